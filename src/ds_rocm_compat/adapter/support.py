"""Which ops can work on ROCm, and on this machine."""

from __future__ import annotations

import subprocess
import sys
from typing import Any

from ..messages import CompatError
from ..toolchain import find_cxx, words_of
from .describe import DEEP_COMPILE

UNSUPPORTED = {
    "custom_collective": "it signals between GPUs in ways that we cannot verify on AMD's",
    "cutlass_ops": "it needs CUTLASS and NVIDIA's dskernels",
    "evoformer_attn": "it needs CUTLASS",
    "fused_glu": "it needs NVIDIA's WMMA and cp.async instructions",
    "gds": "it needs NVIDIA's GPUDirect Storage",
    "ragged_device_ops": "it needs NVIDIA's dskernels",
    "sparse_attn": "it needs Triton 1.0, which has no AMD back end",
}


def obstacle(builder: Any) -> str | None:
    """Why this op cannot be built here even with a compiler; None if it can."""
    if builder.name in UNSUPPORTED:
        return f"{builder.name} is not supported on ROCm: {UNSUPPORTED[builder.name]}."
    if builder.name == DEEP_COMPILE and not sys.modules["torch"].distributed.is_nccl_available():
        return f"{DEEP_COMPILE} needs a torch that was built with RCCL."
    if builder.name == "async_io" and _lacks_libaio():
        return "async_io needs libaio. Run `sudo apt install libaio-dev`, or point CFLAGS and LDFLAGS at it."
    return None


def _lacks_libaio() -> bool:
    """Upstream's probe is C, and fails to link when CC is a C++ compiler."""
    try:
        cxx = find_cxx()
    except CompatError:
        return False  # the missing compiler is the thing to report
    program = b"#include <libaio.h>\nint main() { return io_submit(0, 0, 0); }"
    flags = (*words_of("CFLAGS"), *words_of("LDFLAGS"))
    command = [*cxx, "-x", "c++", "-", "-x", "none", *flags, "-laio", "-o", "/dev/null"]
    return subprocess.run(command, input=program, capture_output=True).returncode != 0
