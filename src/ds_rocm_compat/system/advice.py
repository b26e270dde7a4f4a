"""How to install a missing part of ROCm, on this machine's kind of install."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

PIP_PACKAGES = ("_rocm_sdk_devel", "_rocm_sdk_core")  # the first has all of the second, and the math headers
PIP_ADVICE = 'Run `pip install "rocm[devel]"`, with the index that your torch came from, and then `rocm-sdk init`.'
# Each package manager's command, and how it names a package of headers.
MANAGERS = {"apt": ("install", "-dev"), "pacman": ("-S", ""), **dict.fromkeys(("dnf", "zypper"), ("install", "-devel"))}


def _manager() -> str:
    return next((name for name in MANAGERS if os.path.exists(f"/usr/bin/{name}")), "apt")


def for_compiler() -> str:
    command = f"sudo {_manager()} {MANAGERS[_manager()][0]} rocm-hip-sdk"
    return (
        f"Install ROCm's development packages (from AMD's repository: `{command}`), "
        "or set ROCM_PATH to the folder that holds bin/hipcc."
    )


def for_headers(libraries: Iterable[str], root: Path) -> str:
    if root.name in PIP_PACKAGES:
        return PIP_ADVICE
    if root.is_relative_to("/nix") or (root / ".spack").exists() or (root / "conda-meta").exists():
        return f"Add {', '.join(libraries)} to this environment, with their headers on CPATH."
    (verb, suffix), prefix = MANAGERS[_manager()], "lib" if (_manager(), root) == ("apt", Path("/usr")) else ""
    packages = " ".join(f"{prefix}{name}{suffix}" for name in libraries)
    return f"Run `sudo {_manager()} {verb} {packages}`, or put their headers on CPATH."
