"""The GPU builders of the installed DeepSpeed, for the command line."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from .. import hook
from ..messages import CompatError
from ..ops import OPS
from .loading import OwnBuilder


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """DeepSpeed and its child processes print to stdout, which is for our results alone."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def builders() -> dict[str, Any]:
    os.environ["DS_ACCELERATOR"] = "cuda"  # also where there is no GPU
    try:
        importlib.import_module("deepspeed")
        found: dict[str, Any] = importlib.import_module("deepspeed.ops.op_builder.all_ops").ALL_OPS
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "deepspeed":
            raise CompatError("DeepSpeed is not installed. Run `pip install deepspeed`.") from None
        raise CompatError(f"`import deepspeed` fails ({error!r}). Run `pip install --upgrade deepspeed`.") from error
    ours = {name: OwnBuilder(name) for name, facts in OPS.items() if facts.own_sources and hook.is_active()}
    return dict(sorted({**found, **ours}.items()))
