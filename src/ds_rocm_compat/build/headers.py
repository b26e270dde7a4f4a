"""The headers that a build needs from this machine."""

from __future__ import annotations

import functools
import subprocess
import sysconfig
from pathlib import Path

from ..messages import CompatError
from ..ops import facts_of
from ..sources import Op
from ..system import advice
from ..system.toolchain import Rocm


def python_headers() -> Path:
    folder = Path(sysconfig.get_config_var("INCLUDEPY"))
    for candidate in (Path(sysconfig.get_path("include")), folder):
        if (candidate / "Python.h").is_file():
            return candidate
    version = sysconfig.get_python_version()
    raise CompatError(f"Python's headers are not in {folder}. Run `sudo apt install python{version}-dev`.")


def require_math_headers(rocm: Rocm, op: Op) -> None:
    """Only the training layers need any."""
    needed = {name: f"{name}/{name}.h" for name in facts_of(op.name).links.split()}
    if missing := {name: header for name, header in needed.items() if not _has(rocm, header)}:
        cure = advice.for_headers(missing, rocm.root)
        raise CompatError(f"{op.name} needs {', '.join(missing.values())}, which the ROCm in {rocm.root} lacks. {cure}")


@functools.cache
def _has(rocm: Rocm, header: str) -> bool:
    """Spack, Nix and modules keep each library apart, and tell the compiler where."""
    if (rocm.root / "include" / header).is_file():
        return True
    program = f"#if !__has_include(<{header}>)\n#error\n#endif\n".encode()
    command = [str(rocm.compiler), "--offload-arch=gfx90a", "-E", "-x", "c++", "/dev/stdin", "-o", "/dev/null"]
    return subprocess.run(command, input=program, capture_output=True).returncode == 0
