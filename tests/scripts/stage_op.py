"""stage_op.py OP FOLDER [FIX...]: stages an op without these fixes, and prints the flags that its kernels get."""

import json
import sys
from pathlib import Path

from without import staged

name, folder, *removed = sys.argv[1:]
made, includes = staged(name, Path(folder), removed)
print(
    json.dumps(
        ["-std=c++17", "-D__HIP_PLATFORM_AMD__=1", *(f"-I{path}" for path in includes), *made.draft.compile_flags]
    )
)
