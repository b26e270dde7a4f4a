"""Lists and removes what we put in a cache folder. Other files there are never touched."""

from __future__ import annotations

import re
import stat
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .entry import Label, label_in, read_unnoticed
from .folders import Folder
from .locks import is_held, sweep
from .store import DAY, entries_in

_OUR_STEM = re.compile(r"\w+-[0-9a-f]{20}-[0-9a-f]{12}")


@dataclass(frozen=True)
class Listed:
    path: Path
    label: Label | None  # None: damaged or unreadable
    is_readable: bool
    size: int
    idle_days: float
    is_shared: bool  # other users can load it, and they leave no trace

    def is_surely_unused(self, days: int) -> bool:
        return self.is_readable and (not self.label or (self.idle_days >= days and not self.is_shared))


def listing(folder: Folder) -> Iterator[Listed]:
    for path in entries_in(folder):
        if _OUR_STEM.fullmatch(path.stem) and path.is_file():
            status = path.stat()
            try:
                label, is_readable = label_in(read_unnoticed(path)), True
            except OSError:
                label, is_readable = None, False
            idle_days = (time.time() - max(status.st_mtime, status.st_atime)) / DAY
            yield Listed(path, label, is_readable, status.st_size, idle_days, _is_shared(path))


def _is_shared(path: Path) -> bool:
    """The group's bits also stand for an access list."""
    path = path.resolve()
    return bool(path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH)) and all(
        folder.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH) for folder in path.parents
    )


def remove(folder: Folder, entries: Iterable[Listed]) -> None:
    """Remove these, and what builds have left. A running build is left alone."""
    for entry in entries:
        entry.path.unlink(missing_ok=True)
    sweep(folder)
    for path in sorted(folder.builds.glob("*.*")):
        if _OUR_STEM.fullmatch(path.stem) and path.suffix in (".lock", ".log", ".failed"):
            lock = path.with_suffix(".lock")
            if not (folder.entries / f"{path.stem}.so").exists() and not (lock.exists() and is_held(lock)):
                path.unlink(missing_ok=True)
