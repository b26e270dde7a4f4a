"""Lists and removes what we put in a cache folder. Other files there are never touched."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .entry import Label, read_label
from .folders import Folder
from .store import DAY, entries_in
from .turns import is_held, sweep

_OUR_STEM = re.compile(r"\w+-[0-9a-f]{20}-[0-9a-f]{12}")


@dataclass(frozen=True)
class Listed:
    path: Path
    label: Label | None  # None: damaged
    size: int
    idle_days: float


def listing(folder: Folder) -> Iterator[Listed]:
    for path in entries_in(folder):
        if _OUR_STEM.fullmatch(path.stem) and path.is_file():
            status = path.stat()
            yield Listed(path, read_label(path), status.st_size, (time.time() - status.st_mtime) / DAY)


def remove(folder: Folder, idle_days: float) -> list[Listed]:
    """Remove damaged entries, those unused for this long, and what builds have left.

    A job that has loaded an entry keeps its mapping, and a running build is left alone.
    """
    removed = [entry for entry in listing(folder) if not entry.label or entry.idle_days >= idle_days]
    for entry in removed:
        entry.path.unlink(missing_ok=True)
    sweep(folder)
    for path in sorted(folder.builds.glob("*.*")):
        if _OUR_STEM.fullmatch(path.stem) and path.suffix in (".lock", ".log", ".failed"):
            lock = path.with_suffix(".lock")
            if not (folder.entries / f"{path.stem}.so").exists() and not (lock.exists() and is_held(lock)):
                path.unlink(missing_ok=True)
    return removed
