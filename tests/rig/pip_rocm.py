"""Assembles the ROCm that pip installs: a clang, HIP's headers, and libraries with versioned names."""

from __future__ import annotations

from pathlib import Path

from . import rocm
from .store import digest, made, replace_file

RELEASE, HIP_VERSION = "10.1", "7.16.26315"


def assemble() -> Path:
    """A folder for PYTHONPATH. Its parts are those of the rig's ROCm 7.2, under the later numbers."""
    source = rocm.assemble("7.2").root

    def fill(packages: Path) -> None:
        core, libraries = packages / "_rocm_sdk_core", packages / "_rocm_sdk_libraries"
        rocm.copy_hip_headers("7.2", core / "include/hip", HIP_VERSION)
        compiler = (source / "bin/amdclang++").read_text().replace(rocm.HIP_VERSIONS["7.2"], HIP_VERSION)
        replace_file(core / "lib/llvm/bin/clang++", compiler, 0o755)
        (core / "lib/llvm/amdgcn").symlink_to(source / "amdgcn")
        (core / "lib/libamdhip64.so.7").symlink_to(source / "lib/libamdhip64.so")
        (libraries / "lib").mkdir(parents=True)
        (libraries / "lib/libhipblas.so.3").symlink_to(source / "lib/libhipblas.so")
        metadata = f"Metadata-Version: 2.1\nName: rocm-sdk-core\nVersion: {RELEASE}.0\n"
        replace_file(packages / f"rocm_sdk_core-{RELEASE}.0.dist-info/METADATA", metadata)

    return made(f"pip-rocm-{RELEASE}", fill, stamp=digest(Path(__file__), source / "bin/amdclang++"))
