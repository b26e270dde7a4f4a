"""Copies on this machine of the libraries that it loads.

A job needs its library's file for as long as it runs: pages are read as they are touched, and HIP opens the file
again by name at the first launch. On NFS, a file that another machine removes is gone at once.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
import time
from pathlib import Path

from . import folders
from .store import DAY

KEPT_DAYS = 30


def local_copy(library: Path) -> Path:
    """The library itself, where there is no place for a copy."""
    content, home = library.read_bytes(), folders.in_temporary_folder()
    copy = home.root / "loaded" / f"{hashlib.sha256(content).hexdigest()[:32]}.so"
    try:
        for folder in (home.root, copy.parent):
            folder.mkdir(0o700, exist_ok=True)
            if home.why_untrusted(folder) or os.statvfs(folder).f_flag & os.ST_NOEXEC:
                return library
        if not copy.exists() or copy.read_bytes() != content:
            _remove_old_copies(copy.parent)
            with tempfile.TemporaryDirectory(dir=copy.parent) as scratch:
                Path(scratch, copy.name).write_bytes(content)
                Path(scratch, copy.name).replace(copy)
        copy.touch()
    except OSError:
        return library
    return copy


def _remove_old_copies(folder: Path) -> None:
    for path in folder.glob("*.so"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > KEPT_DAYS * DAY:
                path.unlink()
