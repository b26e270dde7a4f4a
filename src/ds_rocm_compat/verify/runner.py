"""Feeds an op's cases to workers, and starts a new one when a kernel kills or hangs it."""

from __future__ import annotations

import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .registry import cases_of

PATIENCE = 300  # seconds for one case


@dataclass(frozen=True)
class Result:
    op: str
    function: str
    dtype: str
    case: str
    status: str  # ok, wrong, raised, crashed, missing; or absent, if this release has no such function
    detail: str
    error: float | None = None  # None if it is not a number, or nothing was compared


def run_op(op: str, library: str, full: bool, seed: int) -> list[Result]:
    cases = list(cases_of(op, full, seed))
    results: list[Result] = []
    while len(results) < len(cases):
        request = {"op": op, "library": library, "full": full, "seed": seed, "first": len(results)}
        for outcome in _work(request, len(cases) - len(results)):
            case = cases[len(results)]
            results.append(Result(op, case.function, case.dtype, case.label, **outcome))
    return [result for result in results if result.status != "absent"]


def _work(request: dict[str, Any], count: int) -> Iterator[dict[str, Any]]:
    """Up to `count` outcomes. Kernels print, so results have a pipe of their own."""
    reading, writing = os.pipe()
    command = [sys.executable, "-m", f"{__package__}.worker", json.dumps({**request, "descriptor": writing})]
    with tempfile.TemporaryFile() as output, os.fdopen(reading, "rb", buffering=0) as results:
        worker = subprocess.Popen(command, stdout=output, stderr=output, pass_fds=[writing])
        os.close(writing)
        try:
            for _ in range(count):
                if not select.select([results], [], [], PATIENCE)[0]:
                    yield {"status": "crashed", "detail": f"no answer in {PATIENCE} s"}
                    return
                if not (line := results.readline()):
                    status = worker.wait()
                    output.seek(0)
                    last_words = output.read().decode(errors="replace").strip().rpartition("\n")[2]
                    yield {"status": "crashed", "detail": f"exit status {status}: {last_words[-300:]}"}
                    return
                outcome = json.loads(line)
                last = outcome.pop("last")
                yield outcome
                if last:
                    return
        finally:
            worker.kill()
            worker.wait()
