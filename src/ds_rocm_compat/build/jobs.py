"""Runs compiler commands side by side, with progress, one log and one short error."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import signal
import subprocess
import threading
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import IO

from ..messages import CompatError, say
from ..system.capacity import job_count
from .commands import Command

_ERROR = re.compile(r"(?im)^.*(\berror\b:|undefined reference|multiple definition|cannot find|no space left).*$")
# Runs a command, and ends its whole group when our end of a pipe closes. That happens however this process dies.
_UNTIL_EOF = 'exec 3<&0 </dev/null; (read _ <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" 3<&-'


def run_all(commands: list[Command], folder: Path, log_path: Path, slots: threading.Semaphore | None = None) -> None:
    """Start them in order. The first failure, or Ctrl-C, ends the rest. Builds that run side by side share `slots`."""
    waiting, finished, limit = list(commands), 0, job_count()
    slots = slots or threading.Semaphore(limit)
    running: dict[Future[tuple[bytes, bytes]], tuple[Command, subprocess.Popen[bytes]]] = {}
    reading, writing = os.pipe()
    with open(reading, "rb") as lifeline, open(writing, "wb"), ThreadPoolExecutor(limit) as readers:
        try:
            while waiting or running:
                while waiting and slots.acquire(blocking=not running):
                    command = waiting.pop(0)
                    process = _start(command, folder, lifeline)
                    running[readers.submit(process.communicate)] = command, process
                for output in wait(running, return_when=FIRST_COMPLETED).done:
                    command, process = running.pop(output)
                    slots.release()
                    _report(command, process.returncode, output.result()[0].decode(errors="replace"), log_path)
                    finished += 1
                    if len(commands) > 1:
                        say(f"[{finished}/{len(commands)}] compiled {command.label}")
        finally:
            for _, process in running.values():
                slots.release()
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def _start(command: Command, folder: Path, lifeline: IO[bytes]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["/bin/sh", "-c", _UNTIL_EOF, "sh", *command.arguments],
        cwd=folder,
        env={**os.environ, **command.variables, "TMPDIR": ".", "LC_ALL": "C"},
        stdin=lifeline,
        stdout=subprocess.PIPE,  # a file could not take the news that the disk is full
        stderr=subprocess.STDOUT,
        start_new_session=True,  # so that the compilers behind hipcc can be ended with it
    )


def _report(command: Command, status: int, output: str, log_path: Path) -> None:
    with open(log_path, "a", encoding="utf-8", errors="replace") as log:
        log.write(f"$ {shlex.join(command.arguments)}\n{output}\n")
    if not status:
        return
    if found := _ERROR.search(output):
        cause = found[0].strip()
    elif status in (-signal.SIGKILL, 128 + signal.SIGKILL):
        cause = "The compiler was killed, probably for lack of memory. Try MAX_JOBS=1."
    else:
        cause = output.strip()[-300:] or f"exit status {status}"
    raise CompatError(f"Building {command.label} failed:\n  {cause[:600]}\nFull log: {log_path}")
