"""The headers that a build needs from this machine."""

from __future__ import annotations

import functools
import subprocess
import sysconfig
from pathlib import Path

from ..messages import CompatError
from ..system import advice
from ..system.toolchain import Rocm
from .plan import Plan

# By the library that has each. torch's own headers need thrust, and its CUDAContext.h needs three more.
OF_EVERY_OP = {"hipblas": "hipblas/hipblas.h", "rocthrust": "thrust/complex.h"}
OF_TORCHS_CONTEXT = {name: f"{name}/{name}.h" for name in ("hipsparse", "hipblaslt", "hipsolver")}


def python_headers() -> Path:
    folder = Path(sysconfig.get_config_var("INCLUDEPY"))
    for candidate in (Path(sysconfig.get_path("include")), folder):
        if (candidate / "Python.h").is_file():
            return candidate
    version = sysconfig.get_python_version()
    raise CompatError(f"Python's headers are not in {folder}. Run `sudo apt install python{version}-dev`.")


def require_math_headers(rocm: Rocm, plan: Plan | None = None) -> None:
    """Those of the plan's op, or else those that all of DeepSpeed's need."""
    if plan and plan.op.is_ours:
        return
    needed = OF_EVERY_OP | (OF_TORCHS_CONTEXT if plan and _includes_torchs_context(plan) else {})
    if missing := {name: header for name, header in needed.items() if not _has(rocm, header)}:
        cure = advice.for_headers(missing, rocm.root)
        raise CompatError(f"The ROCm in {rocm.root} lacks {', '.join(missing.values())}. {cure}")


def _includes_torchs_context(plan: Plan) -> bool:
    left_out = set(plan.op.sources) - set(plan.draft.sources)
    return any("/CUDAContext" in text for path, text in plan.draft.files.items() if path not in left_out)


@functools.cache
def _has(rocm: Rocm, header: str) -> bool:
    """Spack, Nix and modules keep each library apart, and tell the compiler where."""
    if (rocm.root / "include" / header).is_file():
        return True
    program = f"#if !__has_include(<{header}>)\n#error\n#endif\n".encode()
    command = [str(rocm.compiler), "--offload-arch=gfx90a", "-E", "-x", "c++", "/dev/stdin", "-o", "/dev/null"]
    return subprocess.run(command, input=program, capture_output=True).returncode == 0
