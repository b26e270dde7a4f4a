"""The Python, torch and DeepSpeed of this process, and which versions we have tested."""

from __future__ import annotations

import functools
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from ..messages import CompatError
from .archs import processor

TESTED = {"DeepSpeed": ("0.14.0", "0.20.4"), "torch": ("2.3", "2.16"), "ROCm": ("6.0", "10.1")}
TESTED_ARCHS = "gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1101 gfx1102 gfx1103 gfx1150 gfx1151 gfx1200 gfx1201".split()
TORCH_ADVICE = "Run `pip install --force-reinstall torch --index-url URL`, with the ROCm URL at pytorch.org."


def release_of(version: str) -> Version:
    """6.2.41133 of `6.2.41133-dd7f95766`, and 2.6.0 of `2.6.0a0+git1`. It is 0 where there is no telling."""
    try:
        return Version(Version(version.partition("-")[0]).base_version)
    except InvalidVersion:
        return Version("0")


def minor_of(version: str) -> tuple[int, int]:
    return release_of(version).major, release_of(version).minor


@dataclass(frozen=True)
class Stack:
    torch: str
    torch_commit: str
    torch_hip: str
    torch_folder: Path
    python_abi: str
    abi_flags: tuple[str, ...]

    def hipify_knows(self, name: str) -> bool:
        from torch.utils.hipify.hipify_python import PYTORCH_MAP

        return name in PYTORCH_MAP


@functools.cache
def probe() -> Stack:
    try:
        import torch
    except ImportError:
        raise CompatError(f"torch is not installed. {TORCH_ADVICE}") from None
    if not torch.version.hip:
        raise CompatError(f"torch {torch.__version__} is not a ROCm build. {TORCH_ADVICE}")
    flags = [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}"]
    for name in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI"):
        if value := getattr(torch._C, f"_PYBIND11_{name}", None):  # gone in torch 2.9
            flags.append(f'-DPYBIND11_{name}="{value}"')
    return Stack(
        torch=str(torch.__version__),
        torch_commit=torch.version.git_version,
        torch_hip=torch.version.hip,
        torch_folder=Path(torch.__file__).parent,
        python_abi=sysconfig.get_config_var("SOABI"),
        abi_flags=tuple(flags),
    )


def require_supported_deepspeed(version: str) -> None:
    oldest = TESTED["DeepSpeed"][0]
    if Version("0") < release_of(version) < Version(oldest):  # a checkout that was never installed says 0.0.0
        raise CompatError(
            f"DeepSpeed {version} is too old for ds-rocm-compat. Run `pip install 'deepspeed>={oldest}'`, "
            "or set DS_ROCM_COMPAT=0 to build it without our fixes."
        )


def untested(versions: dict[str, str], archs: Iterable[str]) -> list[str]:
    """The parts of a stack that we try, but have never tested. `versions` has keys of TESTED."""
    from packaging.specifiers import SpecifierSet

    def is_tested(release: Version, oldest: str, newest: str) -> bool:
        return release in SpecifierSet(f">={oldest},<={newest}") or release in SpecifierSet(f"=={newest}.*")

    parts = [
        f"{name} {version}" for name, version in versions.items() if not is_tested(release_of(version), *TESTED[name])
    ]
    return parts + [arch for arch in archs if processor(arch) not in TESTED_ARCHS]
