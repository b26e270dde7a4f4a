"""Finds ROCm and the C++ compiler, and tells one from another without running them."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..messages import CompatError
from .stack import minor_of

ROCM_VARIABLES = ("ROCM_HOME", "ROCM_PATH")  # in torch's order
INSTALL_ROOT = Path("/opt")
INSTALL_ADVICE = (
    "Install ROCm's development packages (from AMD's repository: `sudo apt install rocm-hip-sdk`), "
    "or set ROCM_PATH to the folder that holds bin/hipcc."
)


@dataclass(frozen=True)
class Rocm:
    root: Path
    hip_version: tuple[int, ...]

    @property
    def hipcc(self) -> Path:
        return self.root / "bin/hipcc"

    @property
    def release(self) -> str:
        return f"{self.hip_version[0]}.{self.hip_version[1]}"

    def files(self) -> list[Path]:
        """Those that make this ROCm what it is."""
        clang_folders = [self.root / name for name in ("llvm/bin", "lib/llvm/bin", "bin")]
        clangs = [Path(folder, "clang++") for folder in (os.environ.get("HIP_CLANG_PATH"), *clang_folders) if folder]
        headers = sorted((self.root / "include/hip").rglob("*.h"))
        return [self.hipcc, *[clang for clang in clangs if clang.is_file()][:1], *headers]


def _rocm_at(root: Path) -> Rocm | None:
    header = root / "include/hip/hip_version.h"  # unlike .info, every packaging has it
    if not (os.path.isfile(root / "bin/hipcc") and os.path.isfile(header)):
        return None
    numbers = re.findall(r"define HIP_VERSION_(?:MAJOR|MINOR|PATCH)\s+(\d+)", header.read_text())
    return Rocm(root, tuple(map(int, numbers))) if len(numbers) == 3 else None


def find_rocm(torch_hip: str) -> Rocm:
    for variable in ROCM_VARIABLES:
        if value := os.environ.get(variable, "").strip():
            if rocm := _rocm_at(Path(value).expanduser().absolute()):
                return rocm
            raise CompatError(f"{variable} is {value}, which lacks bin/hipcc or HIP's headers. {INSTALL_ADVICE}")
    hipcc = shutil.which("hipcc")
    on_path = [*Path(hipcc).resolve().parents][1:3] + [Path(hipcc).absolute().parent.parent] if hipcc else []
    installed = sorted(INSTALL_ROOT.glob("rocm*"), key=lambda root: minor_of(root.name[5:]) != minor_of(torch_hip))
    for root in on_path + installed:
        if rocm := _rocm_at(root):
            return rocm
    raise CompatError(f"There is no hipcc: torch's wheel holds ROCm's libraries, but no compiler. {INSTALL_ADVICE}")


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
