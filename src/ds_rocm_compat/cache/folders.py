"""Which cache folders there are."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..messages import CompatError, warn
from . import trust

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

    def why_untrusted(self, path: Path) -> str | None:
        return trust.why_untrusted(path, self.root, self.is_private)

    def prepare(self) -> None:
        """Make it ready for a build, or raise OSError."""
        for folder in (*reversed(self.root.parents), self.root, self.entries, self.builds):
            if not folder.is_dir():
                folder.mkdir(0o700 if self.is_private else 0o775, exist_ok=True)
            if folder in (self.root, self.builds) and (reason := self.why_untrusted(folder)):
                warn(f"not using the cache {self.root}: {reason}")
                raise OSError(reason)
        for folder in (self.entries, self.builds):
            tempfile.TemporaryFile(dir=folder).close()


def named() -> list[Folder]:
    """The folders that the user listed."""
    listed = [item.strip() for item in os.environ.get(VARIABLE, "").split(os.pathsep)]
    return [Folder(Path(os.path.abspath(os.path.expanduser(item))), False) for item in listed if item]


def _default() -> Folder:
    home = os.environ.get("XDG_CACHE_HOME", "")
    return Folder(
        Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache"), "ds-rocm-compat").absolute(), True
    )


def in_temporary_folder() -> Folder:
    return Folder(Path(os.environ.get("TMPDIR") or "/tmp", f"ds-rocm-compat-{os.geteuid()}").absolute(), True)


def search_path() -> Iterator[Folder]:
    """Where to look and to build, in order. It ends at the first that can be written."""
    chosen = named() or [_default()]
    yield from chosen
    if not any(_is_writable(folder) for folder in chosen):
        yield from (folder for folder in (_default(), in_temporary_folder()) if folder not in chosen)


def _is_writable(folder: Folder) -> bool:
    return os.access(folder.builds, os.W_OK) and not folder.why_untrusted(folder.builds)


def first_writable(among: Iterable[Folder] | None = None) -> Folder:
    failures = []
    for folder in among or search_path():
        try:
            folder.prepare()
            return folder
        except OSError as error:
            failures.append(f"{folder.root}: {error.strerror or error}")
    raise CompatError(f"There is no folder to build in ({'; '.join(failures)}). Set {VARIABLE} to one.")
