"""Builds the stand-ins for libamdhip64, libhipblas and libhiprand out of runtime/."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

from .registries import conda_env
from .store import RIG, call, digest, made

SOURCES = RIG / "runtime"
LLVM = "18.1.8"  # reads the IR of clang 17 too


def llvm(version: str) -> Path:
    return conda_env(
        f"llvm-{version}", *(f"{name}=={version}" for name in ("clangxx", "lld", "llvm-tools", "clang-tools"))
    )


def libraries() -> Path:
    def build(folder: Path) -> None:
        shutil.copy(SOURCES / "retarget.py", folder)
        (folder / "kernels").mkdir()
        settings = {
            "PYTHON": Path(sys.executable).resolve(),
            "RETARGET": folder / "retarget.py",
            "LLVM": llvm(LLVM),
            "KERNELS": folder / "kernels",
        }

        def link(name: str, *arguments: str | Path) -> None:
            flags = [
                "-std=c++17",
                "-O3",
                "-march=x86-64-v3",
                "-fopenmp-simd",
                "-shared",
                "-fPIC",
                "-fno-semantic-interposition",
            ]
            call("g++", *flags, f"-Wl,-soname,{name}", "-o", folder / name, *arguments)

        hip = [path for path in SOURCES.glob("*.cpp") if path.stem not in ("hipblas", "hiprand")]
        link("libamdhip64.so", *hip, *(f'-DRIG_{name}="{value}"' for name, value in settings.items()))
        link("libhiprand.so", SOURCES / "hiprand.cpp")
        link("libhipblas.so", SOURCES / "hipblas.cpp", folder / "libamdhip64.so", f"-Wl,-rpath,{folder}")

    return made("runtime", build, stamp=digest(Path(__file__), *sorted(SOURCES.glob("*.*"))))
