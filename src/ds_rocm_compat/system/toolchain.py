"""Finds ROCm and the C++ compiler, and tells one from another without running them."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..messages import CompatError
from . import advice
from .stack import minor_of

ROCM_VARIABLES = ("ROCM_HOME", "ROCM_PATH")  # in torch's order
INSTALL_ROOT = Path("/opt")
LAST_SHARED_NUMBER = (7, 14)
COMPILERS = ("bin/hipcc", "bin/amdclang++", "lib/llvm/bin/clang++", "llvm/bin/clang++")


@dataclass(frozen=True)
class Rocm:
    root: Path
    hip_version: tuple[int, ...]
    compiler: Path  # hipcc, or clang where there is none

    @property
    def release(self) -> str:
        """ROCm's own number, which is HIP's only up to 7.14."""
        hip, torch = self.hip_version[:2], sys.modules.get("torch.version")
        named = [file.read_text() for file in [self.root / ".info/version"] if file.is_file()]
        if minor_of(getattr(torch, "hip", None) or "") == hip and getattr(torch, "rocm", None):
            named.append(vars(torch)["rocm"])
        if hip > LAST_SHARED_NUMBER and not named:
            return "with HIP {}.{}".format(*hip)
        return "{}.{}".format(*(minor_of(named[0].strip()) if hip > LAST_SHARED_NUMBER else hip))

    @property
    def is_from_pip(self) -> bool:
        return self.root.name in advice.PIP_PACKAGES

    def files(self) -> list[Path]:
        """Those that make this ROCm what it is."""
        clang_folders = [self.root / name for name in ("llvm/bin", "lib/llvm/bin", "bin")]
        clangs = [Path(folder, "clang++") for folder in (os.environ.get("HIP_CLANG_PATH"), *clang_folders) if folder]
        headers = sorted((self.root / "include/hip").rglob("*.h"))
        return [self.compiler, *[clang for clang in clangs if clang.is_file()][:1], *headers]


def _rocm_at(root: Path) -> Rocm | None:
    header = root / "include/hip/hip_version.h"  # unlike .info, every packaging has it
    compiler = next((root / name for name in COMPILERS if os.path.isfile(root / name)), None)
    if not (compiler and os.path.isfile(header)):
        return None
    numbers = re.findall(r"define HIP_VERSION_(?:MAJOR|MINOR|PATCH)\s+(\d+)", header.read_text())
    return Rocm(root, tuple(map(int, numbers)), compiler) if len(numbers) == 3 else None


def find_rocm(torch_hip: str) -> Rocm:
    specs = filter(None, map(importlib.util.find_spec, advice.PIP_PACKAGES))
    pips_folders = [Path(folder) for spec in specs for folder in spec.submodule_search_locations or ()]
    pips = next(filter(None, map(_rocm_at, pips_folders)), None)
    if pips and pips.hip_version[:2] == minor_of(torch_hip):
        return pips  # torch runs on it. Any other, such as a leftover ROCM_PATH's, would be a second runtime
    cure = advice.for_compiler(torch_hip)
    for variable in ROCM_VARIABLES:
        if value := os.environ.get(variable, "").strip():
            if rocm := _rocm_at(Path(value).expanduser().absolute()):
                return rocm
            raise CompatError(f"{variable} is {value}, which lacks a compiler or HIP's headers. {cure}")
    if pips:
        return pips
    if pips_folders:
        raise CompatError(f"The ROCm in {pips_folders[0]} lacks a compiler or HIP's headers. {advice.for_pips_rocm()}")
    program = shutil.which("hipcc") or shutil.which("amdclang++")
    on_path = [*Path(program).resolve().parents][1:4] + [Path(program).absolute().parent.parent] if program else []
    folders = sorted([*INSTALL_ROOT.glob("rocm*"), *INSTALL_ROOT.glob("rocm/core*")])
    installed = sorted(filter(None, map(_rocm_at, folders)), key=lambda it: it.hip_version[:2] != minor_of(torch_hip))
    for rocm in filter(None, [*map(_rocm_at, on_path), *installed]):
        return rocm
    raise CompatError(f"There is no hipcc, nor ROCm's clang: torch's wheel holds no compiler. {cure}")


def words_of(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise CompatError(f"{variable} is not a valid command line ({error}). Correct it, or unset it.") from None


def find_cxx() -> list[str]:
    """The command that links every op, and compiles the CPU ones."""
    value = os.environ.get("CXX", "").strip() or "c++"
    program, *arguments = [value] if shutil.which(value) else words_of("CXX") or [value]
    if not (found := shutil.which(program)):
        raise CompatError(f"There is no C++ compiler {program!r}. Run `sudo apt install g++`, or set CXX.")
    return [os.path.abspath(found), *arguments]


def fingerprint(files: Iterable[Path], settings: Iterable[str]) -> str:
    """Goes by content, so that it survives a move. A compiler's first megabyte holds its build id."""
    total = hashlib.sha256(repr(list(settings)).encode())
    for path in files:
        with open(path, "rb") as file:
            total.update(b"%d\0%s" % (os.fstat(file.fileno()).st_size, file.read(1 << 20)))
    return total.hexdigest()


@dataclass(frozen=True)
class Toolchain:
    cxx: list[str]
    rocm: Rocm | None  # a CPU op needs none

    @classmethod
    def find(cls, torch_hip: str, for_gpu: bool) -> Toolchain:
        rocm = find_rocm(torch_hip) if for_gpu else None
        return cls(find_cxx(), rocm)

    @functools.cached_property
    def identity(self) -> str:
        # With a launcher such as `ccache g++`, the compiler is a later word.
        programs = [shutil.which(word) for word in self.cxx]
        files = [Path(program) for program in programs if program] + (self.rocm.files() if self.rocm else [])
        arguments = [word for word, program in zip(self.cxx, programs) if not program]
        appended = [os.environ.get(f"HIPCC_{step}_FLAGS_APPEND", "") for step in ("COMPILE", "LINK")]
        return fingerprint(files, arguments + appended)
