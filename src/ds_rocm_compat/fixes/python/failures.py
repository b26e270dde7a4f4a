"""Closes the feature that needs a Python fix, when that fix cannot be applied. The rest of DeepSpeed still works."""

from __future__ import annotations

import fnmatch
import inspect
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ...messages import CompatError, warn
from ...system.stack import TESTED

# By fix: the functions and methods of its module that could give a wrong result without it.
# Without any other fix, DeepSpeed raises an error of its own.
NEEDED_BY = {
    "rocm-builder": "*.load *.jit_load *.builder",
    "inference-engine": "*.__init__",
    "injected-layers": "policy_to_ds_container",
    "hybrid-engine": "*.__init__",
    "v2-engine": "build_*",
    "llama-residual": "*.forward",
    "fused-adam-steps": "*.__init__",
    "cpu-optimizers": "*.__init__",
}


def close(fix: str, module: ModuleType, error: Exception) -> str:
    """Returns the advice that the feature now raises."""
    advice = (
        f"The fix {fix} does not recognise {module.__name__} ({error!r}). Upgrade ds-rocm-compat, or run "
        f"`pip install --force-reinstall --no-deps 'deepspeed<={TESTED['DeepSpeed'][1]}'`. "
        "DS_ROCM_COMPAT=0 runs without any fix."
    )

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise CompatError(advice)

    patterns = NEEDED_BY.get(fix, "").split()
    closed = [place for path, place in _functions(module) if any(fnmatch.fnmatchcase(path, each) for each in patterns)]
    for owner, name in closed:
        for holder in _importers(module, name) if owner is module else [owner]:
            setattr(holder, name, refuse)
    if patterns and not closed:
        warn(advice)
    return advice


def _functions(module: ModuleType) -> Iterator[tuple[str, tuple[Any, str]]]:
    for name, value in vars(module).items():
        if inspect.isfunction(value):
            yield name, (module, name)
        elif inspect.isclass(value) and value.__module__ == module.__name__:
            yield from ((f"{name}.{method}", (value, method)) for method in vars(value))


def _importers(module: ModuleType, name: str) -> list[ModuleType]:
    """DeepSpeed's other modules hold the function already if this package was imported late."""
    deepspeeds = [each for path, each in list(sys.modules.items()) if path.partition(".")[0] == "deepspeed"]
    return [module, *(each for each in deepspeeds if getattr(each, "__dict__", {}).get(name) is vars(module)[name])]
