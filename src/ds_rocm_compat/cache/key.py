"""What must be equal for a binary to serve. The compiler and the archs are recorded beside it."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from ..recipe.data import CSRC, PATCHES, RECIPE
from ..recipe.op import Op
from ..stack import Stack


def key_of(stack: Stack, op: Op) -> str:
    """Holds no path and needs no compiler, so that entries travel to machines that have neither."""
    flags = (op.host_flags, op.device_flags, op.link_flags)
    cpu = cpu_features() if any(flag.endswith("=native") for group in flags for flag in group) else ""
    torch = (stack.torch, stack.torch_commit, stack.torch_hip, stack.abi_flags, stack.python_abi)
    total = hashlib.sha256(repr((op.name, op.import_name, op.sources, op.include_dirs, flags, torch, cpu)).encode())
    contents = {name: text.encode() for name, text in op.files.items()}
    for folder, pattern in ((CSRC, "**/*.h*"), (PATCHES, "*.patch"), (RECIPE, "*.py")):
        contents.update({f"/{path.relative_to(folder)}": path.read_bytes() for path in folder.glob(pattern)})
    for name, content in sorted(contents.items()):
        total.update(b"%s\0%d\0%s" % (name.encode(), len(content), content))
    return total.hexdigest()


def cpu_features() -> str:
    first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    return " ".join(re.findall(r"(?m)^(?:vendor_id|cpu family|model|flags|Features|CPU part)\s*:(.*)", first_core))
