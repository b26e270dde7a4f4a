"""Which cache folders there are, and which can be trusted: loading a library runs its code."""

from __future__ import annotations

import os
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..messages import CompatError, say

VARIABLE = "DS_ROCM_COMPAT_CACHE"
FORMAT = "v1"


@dataclass(frozen=True)
class Folder:
    root: Path
    is_private: bool  # a default, which the user never chose

    @property
    def entries(self) -> Path:
        return self.root / FORMAT

    @property
    def builds(self) -> Path:
        """Locks, logs and the stages of running builds."""
        return self.entries / "builds"

    def distrust(self, path: Path) -> str | None:
        """Why any user could have written `path`, which lies in this folder; None if not."""
        try:
            real, root = path.resolve(), self.root.resolve()
            below = None
            for part in (real, *real.parents):
                status = part.stat()
                inside = part == root or root in part.parents
                # In a sticky folder such as /tmp, nobody can replace what belongs to another.
                guarded = status.st_mode & stat.S_ISVTX and not inside and below in (0, os.geteuid())
                if status.st_mode & stat.S_IWOTH and not guarded:
                    return f"any user can write to {part} (run `chmod o-w` on it)"
                if self.is_private and inside and status.st_uid not in (0, os.geteuid()):
                    return f"{part} belongs to another user"
                below = status.st_uid
        except OSError as error:
            return str(error)
        return None

    def prepare(self) -> None:
        """Make it ready for a build, or raise OSError."""
        for folder in (*reversed(self.root.parents), self.root, self.entries, self.builds):
            if not folder.is_dir():
                folder.mkdir(0o700 if self.is_private else 0o775, exist_ok=True)
            if folder in (self.root, self.builds) and (reason := self.distrust(folder)):
                say(f"not using the cache {self.root}: {reason}")
                raise OSError(reason)
        for folder in (self.entries, self.builds):
            tempfile.TemporaryFile(dir=folder).close()


def configured() -> list[Folder]:
    """The folders that the user listed, or else the default."""
    listed = [item.strip() for item in os.environ.get(VARIABLE, "").split(os.pathsep)]
    return [Folder(Path(os.path.abspath(os.path.expanduser(item))), False) for item in listed if item] or [_default()]


def _default() -> Folder:
    home = os.environ.get("XDG_CACHE_HOME", "")
    return Folder(
        Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache"), "ds-rocm-compat").absolute(), True
    )


def search_path() -> Iterator[Folder]:
    """Where to look and to build, in order. It ends at the first that can be written."""
    last_resort = Folder(Path(os.environ.get("TMPDIR") or "/tmp", f"ds-rocm-compat-{os.geteuid()}").absolute(), True)
    chosen = configured()
    yield from chosen
    if not any(_is_writable(folder) for folder in chosen):
        yield from (folder for folder in (_default(), last_resort) if folder not in chosen)


def _is_writable(folder: Folder) -> bool:
    return os.access(folder.builds, os.W_OK) and not folder.distrust(folder.builds)


def first_writable() -> Folder:
    failures = []
    for folder in search_path():
        try:
            folder.prepare()
            return folder
        except OSError as error:
            failures.append(f"{folder.root}: {error.strerror or error}")
    raise CompatError(f"There is no folder to build in ({'; '.join(failures)}). Set {VARIABLE} to one.")
