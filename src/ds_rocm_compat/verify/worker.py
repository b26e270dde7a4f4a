"""Runs cases in a process of its own, which a kernel may kill. Writes one line of JSON for each."""

from __future__ import annotations

import json
import math
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..build.pipeline import import_library
from .registry import Case, cases_of
from .trial import Mismatch, Trial


def run_case(module: ModuleType, case: Case, seed: int) -> dict[str, Any]:
    if not hasattr(module, case.function):
        return {"status": "missing" if case.check.in_every_release else "absent", "detail": "not exported"}
    trial = Trial(module, case.function, case.dtype, case.seed(seed))
    status, detail = "ok", ""
    try:
        case.check.body(trial, *case.shape)
        torch.cuda.synchronize()
        trial.holds(trial.checks, "the case compared something")
    except Exception as error:
        status, detail = "wrong" if isinstance(error, Mismatch) else "raised", str(error).partition("\n")[0][:300]
    worst = trial.worst_error if math.isfinite(trial.worst_error) else None
    return {"status": status, "detail": detail, "error": worst}


def _gpu_works() -> bool:
    """After a memory fault, every later call in the process fails."""
    try:
        return bool(torch.ones(1, device="cuda").item() == 1)
    except RuntimeError:
        return False


def main(op: str, library: str, full: bool, seed: int, first: int, descriptor: int) -> None:
    module = import_library(op, Path(library))
    with os.fdopen(descriptor, "wb", buffering=0) as results:
        for case in list(cases_of(op, full, seed))[first:]:
            result = run_case(module, case, seed)
            last = result["status"] in ("wrong", "raised") and not _gpu_works()
            results.write(json.dumps({**result, "last": last}).encode() + b"\n")
            if last:
                return


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
