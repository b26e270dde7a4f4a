"""What `load()` does for one of DeepSpeed's ops."""

from __future__ import annotations

import importlib.machinery
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import archs, build
from ..cache.entry import read_label
from ..cache.key import key_of
from ..messages import CompatError, say
from ..ops import FUSED
from ..recipe.op import Op
from ..stack import probe
from .describe import describe
from .support import UNSUPPORTED, obstacle

_modules: dict[str, ModuleType] = {}


class FusedBuilder:
    """Stands beside DeepSpeed's builders, for our own op."""

    name = FUSED

    def load(self, verbose: bool = False) -> ModuleType:
        return load(self, use_prebuilt=True)


def targets_of(op: Op) -> tuple[str, ...]:
    return archs.targets() if op.on_gpu else ()


def prebuilt_file(op: Op) -> Path | None:
    """The library that pip installed for this op, whoever built it."""
    if "deepspeed" not in sys.modules:
        return None
    stem = str(Path(sys.modules["deepspeed"].__path__[0], *op.import_name.split(".")[1:]))
    return next(filter(Path.is_file, (Path(stem + suffix) for suffix in importlib.machinery.EXTENSION_SUFFIXES)), None)


def prebuilt_fault(op: Op, path: Path, wanted: tuple[str, ...]) -> str | None:
    label = read_label(path)
    if not label:
        return "it was built without our fixes, or has been changed since"
    if label.key != key_of(probe(), op):
        return f"it was built for other sources, fixes, torch or CPU ({label.description})"
    return None if archs.covers(label.archs, wanted) else f"it was built for {', '.join(label.archs)}"


def has_usable_prebuilt(op: Op, wanted: tuple[str, ...]) -> bool:
    path = prebuilt_file(op)
    return bool(path and not prebuilt_fault(op, path, wanted))


def load(builder: Any, use_prebuilt: bool) -> ModuleType:
    if builder.name not in _modules:
        _modules[builder.name] = _load(builder, use_prebuilt)
    return _modules[builder.name]


def _load(builder: Any, use_prebuilt: bool) -> ModuleType:
    if builder.name in UNSUPPORTED:
        raise CompatError(obstacle(builder))
    op = describe(builder)
    wanted = targets_of(op)
    if use_prebuilt and (path := prebuilt_file(op)):
        if not (fault := prebuilt_fault(op, path, wanted)):
            return build.import_library(op.name, path)
        say(f"not using the prebuilt {op.name}: {fault}")
    try:
        return build.load(op, wanted)
    except CompatError as error:
        raise CompatError(obstacle(builder) or str(error)) from None
