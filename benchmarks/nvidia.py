"""Puts our kernels on an NVIDIA GPU, the stand-in for the hardware that we lack. The hook stays off there.

`python benchmarks/nvidia.py [--full]` runs their cases in this one process, so that compute-sanitizer can watch.
"""

import functools
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "src"))

from torch.utils import cpp_extension  # noqa: E402

from ds_rocm_compat.builders.describe import describe  # noqa: E402
from ds_rocm_compat.builders.loading import OwnBuilder
from ds_rocm_compat.sources import (
    CSRC,  # noqa: E402
)
from ds_rocm_compat.verify.registry import cases_of  # noqa: E402
from ds_rocm_compat.verify.worker import run_case  # noqa: E402


@functools.cache
def kernels():
    op, folder = describe(OwnBuilder()), Path(tempfile.gettempdir(), "ds-rocm-compat-nvidia")
    folder.mkdir(mode=0o700, exist_ok=True)
    units = [folder / Path(source.replace(".hip", ".cu")).name for source in op.sources]  # torch goes by the ending
    for unit, source in zip(units, op.sources):
        if not unit.exists():
            unit.write_text(f'#include "{source}"\n')
    settings = {"extra_cflags": ["-O3"], "extra_cuda_cflags": ["-O3"], "extra_include_paths": [str(CSRC)]}
    return cpp_extension.load(op.name, list(map(str, units)), build_directory=str(folder), **settings)


def turn_on():
    OwnBuilder.load = lambda builder: kernels()


if __name__ == "__main__":
    cases = list(cases_of(OwnBuilder().name, full="--full" in sys.argv, seed=0))
    failures = [(case, result) for case in cases if (result := run_case(kernels(), case, 0))["status"] != "ok"]
    for case, result in failures:
        print(case.dtype, case.label, result)
    print(f"{len(failures)} of {len(cases)} cases failed")
    sys.exit(bool(failures))
