"""An op as its builder describes it, and where our own sources are."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from .messages import CompatError

_PACKAGE = Path(__file__).resolve().parent
# A wheel has them inside the package; a checkout has them at its top.
_DATA = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent.parent
CSRC, PATCHES = _DATA / "csrc", _DATA / "patches"
OURS = "ds_rocm_compat/"  # what DeepSpeed's sources call csrc/
FALLBACK_HEADERS = "platform/fallback"  # in csrc/, for those that a ROCm may lack
_INCLUDE = re.compile(r'#\s*include\s*["<]([^">\n]+)[">]')


@dataclass(frozen=True)
class Op:
    """Paths are as in DeepSpeed's repository, wherever it is installed, so that keys travel."""

    name: str
    import_name: str  # of the prebuilt module
    deepspeed: str  # its version; empty for an op of ours
    on_gpu: bool
    sources: tuple[str, ...]
    files: dict[str, str]  # the sources, and every header of theirs that they reach
    include_dirs: tuple[str, ...] = ()
    host_flags: tuple[str, ...] = ()
    device_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()

    @property
    def is_ours(self) -> bool:
        return not self.deepspeed


def read_with_headers(
    sources: Iterable[str], include_dirs: Iterable[str], locate: Callable[[str], Path]
) -> dict[str, str]:
    files: dict[str, str] = {}
    missing = set()

    def read(path: str) -> bool:
        if path not in files and path not in missing:
            try:
                files[path] = locate(path).read_text(encoding="utf-8", errors="replace")
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                missing.add(path)
                return False
            for header in _INCLUDE.findall(files[path]):
                folders = (posixpath.dirname(path), *include_dirs)
                any(read(posixpath.normpath(posixpath.join(folder, header))) for folder in folders)
        return path in files

    for source in sources:
        if not read(source):
            raise CompatError(f"The source {locate(source)} is missing. Reinstall the package that it is part of.")
    return files
