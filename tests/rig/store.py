"""The rig's cache: folders that are made once and shared between runs."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

RIG = Path(__file__).resolve().parent
CHECKOUT = RIG.parent.parent
ROOT = Path(
    os.environ.get("DS_ROCM_RIG_CACHE")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ds-rocm-compat-rig"
).absolute()


class RigError(Exception):
    pass


def made(name: str, make: Callable[[Path], object], stamp: str = "") -> Path:
    """The folder `name`, which `make` fills unless a finished one has the same `stamp`."""
    folder = ROOT / name
    done = folder / ".rig-done"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists() or done.read_text() != stamp:
            print(f"rig: preparing {name}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            done.write_text(stamp)
    return folder


def digest(*parts: str | Path) -> str:
    """A short hash of strings, and of the contents of paths."""
    total = hashlib.sha256()
    for part in parts:
        total.update(part.read_bytes() if isinstance(part, Path) else part.encode())
        total.update(b"\0")
    return total.hexdigest()[:12]


def call(*command: str | Path, cwd: Path | None = None, **env: str) -> str:
    """Run a set-up step and return its output. The caller's build settings are not meant for it."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("DS_BUILD_", "PYTHONPATH", "LD_PRELOAD"))
    }
    if not os.environ.get("DS_ROCM_RIG_NEWEST"):
        inherited["PIP_CONSTRAINT"] = str(RIG / "constraints.txt")
    result = subprocess.run(
        command, cwd=cwd, env={**inherited, **env}, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if result.returncode:
        raise RigError(f"{' '.join(map(str, command))} failed:\n{result.stdout[-3000:]}{result.stderr[-3000:]}")
    return result.stdout


def replace_file(path: Path, text: str, mode: int = 0o644) -> None:
    """Write a new file at `path`: conda's files are links into its package cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(text)
    path.chmod(mode)
