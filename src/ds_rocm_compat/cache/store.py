"""Finds entries, and publishes new ones."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from ..messages import warn
from ..system.archs import covers
from . import folders
from .entry import Label, prefix, read_label, seal

DAY = 24 * 3600


def find(
    op: str, key: str, archs: tuple[str, ...], toolchain: str | None, among: Iterable[folders.Folder] | None = None
) -> Path | None:
    """The entry with the fewest archs that serves. With no `toolchain` here, any will do."""
    for folder in among or folders.search_path():
        serving = []
        for path in entries_in(folder, prefix(op, key)):
            label = read_label(path)
            if label and label.key == key and covers(label.archs, archs) and toolchain in (None, label.toolchain):
                if reason := folder.why_untrusted(path):
                    warn(f"refusing the cached {op}: {reason}")
                else:
                    serving.append((len(label.archs), path))
        if serving:
            path = min(serving)[1]
            _note_use(path)
            return path
    return None


def entries_in(folder: folders.Folder, start: str = "") -> list[Path]:
    try:
        names = sorted(os.listdir(folder.entries))
    except OSError:
        return []
    return [folder.entries / name for name in names if name.startswith(start) and name.endswith(".so")]


def _note_use(path: Path) -> None:
    """For `prune`. At most once a day, to spare shared file systems."""
    with contextlib.suppress(OSError):
        if time.time() - path.stat().st_mtime > DAY:
            os.utime(path)


def publish(library: Path, label: Label, folder: folders.Folder) -> Path:
    """`library` lies in the folder's own file system, so that one rename makes the entry appear, whole."""
    return _place(seal(library.read_bytes(), label), library.with_suffix(".entry"), folder.entries / f"{label.stem}.so")


def copy_entry(entry: Path, stage: Path, folder: folders.Folder) -> Path:
    return _place(entry.read_bytes(), stage / entry.name, folder.entries / entry.name)


def _place(content: bytes, draft: Path, path: Path) -> Path:
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o755), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)
    return path
