"""Whether only trusted users could have written a file: loading a library runs its code."""

from __future__ import annotations

import os
import pwd
import re
import stat
from pathlib import Path

VARIABLE = "DS_ROCM_COMPAT_TRUST"


def why_untrusted(path: Path, root: Path, is_private: bool) -> str | None:
    """None if `path`, which lies in the cache folder `root`, is safe. A private folder is its user's alone."""
    try:
        # Both ways there: whoever can replace a link decides where it leads.
        for file, top in dict.fromkeys([(path, root), (path.resolve(), root.resolve())]):
            for below, part in zip((file, file, *file.parents), (file, *file.parents)):
                if reason := _fault(part, below, part == top or top in part.parents, is_private):
                    return reason
    except OSError as error:
        return str(error)
    return None


def _fault(part: Path, below: Path, is_inside: bool, is_private: bool) -> str | None:
    status = part.stat()
    if is_private and is_inside and status.st_uid not in (0, os.geteuid()):
        return f"{part} belongs to another user"
    if not status.st_mode & stat.S_IWOTH:
        return None
    if is_inside or not status.st_mode & stat.S_ISVTX:
        cure = "run `chmod o-w` on it" if os.geteuid() in (0, status.st_uid) else "copy the cache to a folder of yours"
        return f"any user can write to {part} ({cure})"
    # In a sticky folder such as /scratch nobody can replace what is another's, but anybody could have made it first.
    owner = below.lstat().st_uid
    name = _user_name(owner)
    trusted = re.findall(r"[^\s,;:]+", os.environ.get(VARIABLE, ""))
    if owner in (0, os.geteuid()) or (not is_private and {name, str(owner)} & {below.name, *trusted}):
        return None
    return f"{below} belongs to {name}, and any user could have made it (if you trust them, `export {VARIABLE}={name}`)"


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
