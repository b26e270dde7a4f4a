"""How to install a missing part of ROCm, on this machine's kind of install."""

from __future__ import annotations

import importlib.metadata
import os
from collections.abc import Iterable
from pathlib import Path

from .stack import minor_of

PIP_PACKAGES = ("_rocm_sdk_devel", "_rocm_sdk_core")  # the first has all of the second, and the math headers
# Each package manager's command, and how it names a package of headers.
MANAGERS = {"apt": ("install", "-dev"), "pacman": ("-S", ""), **dict.fromkeys(("dnf", "zypper"), ("install", "-devel"))}
CORE_SDK = (7, 9)  # from this release on, AMD's packages are named amdrocm-*, and go to /opt/rocm/core-X.Y


def _manager() -> str:
    return next((name for name in MANAGERS if os.path.exists(f"/usr/bin/{name}")), "apt")


def _install(packages: str) -> str:
    return f"`sudo {_manager()} {MANAGERS[_manager()][0]} {packages}`"


def usual_folder(release: str) -> str:
    major, minor = minor_of(release)
    return f"/opt/rocm/core-{major}.{minor}" if (major, minor) >= CORE_SDK else f"/opt/rocm-{major}.{minor}.0"


def for_compiler(torch_hip: str) -> str:
    package = "amdrocm-core-sdk" if minor_of(torch_hip) >= CORE_SDK else "rocm-hip-sdk"
    return (
        f"Install ROCm's development packages (from AMD's repository: {_install(package)}), "
        "or set ROCM_PATH to the folder that holds bin/hipcc."
    )


def for_pips_rocm() -> str:
    """Its packages must all be of one version."""
    versions = (each.version for each in importlib.metadata.distributions(name="rocm-sdk-core"))
    return (
        f'Run `pip install "rocm[devel]=={next(versions, "VERSION")}" --index-url URL`, and then `rocm-sdk init`. '
        "URL is AMD's own index, from ROCm's install guide: pytorch.org's lacks this package."
    )


def for_headers(libraries: Iterable[str], root: Path) -> str:
    if root.name in PIP_PACKAGES:
        return for_pips_rocm()
    if root.is_relative_to("/nix") or (root / ".spack").exists() or (root / "conda-meta").exists():
        return f"Add {', '.join(libraries)} to this environment, with their headers on CPATH."
    suffix, prefix = MANAGERS[_manager()][1], "lib" if (_manager(), root) == ("apt", Path("/usr")) else ""
    packages = " ".join(f"{prefix}{name}{suffix}" for name in libraries)
    is_core_sdk = root.resolve().name.startswith("core-")
    return f"Run {_install('amdrocm-core-sdk' if is_core_sdk else packages)}, or put their headers on CPATH."
