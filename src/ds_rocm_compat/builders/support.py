"""Which ops can work on ROCm, and on this machine."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable

from ..messages import CompatError
from ..ops import facts_of
from ..system.toolchain import find_cxx, words_of


def why_unsupported(name: str) -> str | None:
    """Why this op cannot be built here even with a compiler; None if it can."""
    facts = facts_of(name)
    if facts.unsupported:
        return f"{name} is not supported on ROCm: {facts.unsupported}."
    is_missing, cure = NEEDS.get(facts.needs, (bool, ""))
    return f"{name} needs {cure}" if is_missing() else None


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


NEEDS: dict[str, tuple[Callable[[], bool], str]] = {
    "libaio": (_lacks_libaio, "libaio. Run `sudo apt install libaio-dev`, or point CFLAGS and LDFLAGS at it."),
    "RCCL": (lambda: not sys.modules["torch"].distributed.is_nccl_available(), "a torch that was built with RCCL."),
}
