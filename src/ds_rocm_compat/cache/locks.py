"""Lets one process build while the others wait. Locks only save work: without them, each builds its own."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from ..messages import CompatError, say
from .entry import Label
from .folders import Folder
from .store import DAY

STAGE = "stage-"


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o664)
    try:
        yield descriptor
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool | None:
    """None where the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def _note(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _leave_note(path: Path, text: str) -> None:
    with contextlib.suppress(OSError):
        path.unlink(missing_ok=True)  # in a shared cache, it may be another user's
        path.write_text(text, encoding="utf-8", errors="replace")


@contextlib.contextmanager
def build_lock(folder: Folder, label: Label) -> Iterator[None]:
    """Wait for whoever builds this entry. If their build fails meanwhile, raise their error."""
    lock, failure = (folder.builds / f"{label.stem}.{kind}" for kind in ("lock", "failed"))
    earlier_failure = _note(failure)
    with contextlib.ExitStack() as held:
        with contextlib.suppress(PermissionError):  # another user's lock file is as good as no lock
            descriptor = held.enter_context(_opened(lock))
            if _try_lock(descriptor) is False:
                say(f"waiting for {_note(lock).strip() or 'another process'}, which is building {label.op}")
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            with contextlib.suppress(OSError):
                os.pwrite(descriptor, f"process {os.getpid()} on {socket.gethostname()}".ljust(100).encode(), 0)
        if (latest := _note(failure)) and latest != earlier_failure:
            raise CompatError(latest.partition("\n")[2])
        try:
            yield
        except CompatError as error:
            _leave_note(failure, f"{uuid.uuid4()}\n{error}")
            raise


def _local_stages() -> str:
    return f"{STAGE}{socket.gethostname()}@"


@contextlib.contextmanager
def stage_folder(folder: Folder) -> Iterator[Path]:
    sweep(folder)
    stage = Path(tempfile.mkdtemp(prefix=_local_stages(), dir=folder.builds))
    try:
        with _opened(stage / "claim") as descriptor:
            _try_lock(descriptor)
            os.rename(stage / "claim", stage / "owner")  # so that `sweep` never sees it unlocked
            yield stage
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def is_held(lock: Path) -> bool:
    try:
        with _opened(lock) as descriptor:
            return _try_lock(descriptor) is False
    except PermissionError:  # another user's, who may hold it
        return True


def sweep(folder: Folder) -> None:
    """Remove the stages of builds that were killed."""
    for stage in folder.builds.glob(f"{STAGE}*@*"):
        with contextlib.suppress(OSError):
            abandoned = time.time() - stage.stat().st_mtime > DAY
            # Some network file systems keep locks per machine, so another machine's stage goes by age alone.
            if stage.name.startswith(_local_stages()) and (stage / "owner").exists():
                with _opened(stage / "owner") as descriptor:
                    abandoned = abandoned or bool(_try_lock(descriptor))
            if abandoned:
                shutil.rmtree(stage, ignore_errors=True)
