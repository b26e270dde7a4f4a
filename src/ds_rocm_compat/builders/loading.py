"""What `load()` does for an op."""

from __future__ import annotations

import importlib.machinery
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ..build.pipeline import Request, import_library
from ..cache.entry import read_label
from ..messages import CompatError, warn
from ..ops import FUSED, facts_of
from ..system import archs
from .describe import describe
from .support import why_unsupported

_modules: dict[str, ModuleType] = {}


@dataclass(frozen=True)
class OwnBuilder:
    """Stands beside DeepSpeed's builders, for an op of ours."""

    name: str = FUSED

    def load(self, verbose: bool = False) -> ModuleType:
        return load(self, use_prebuilt=True)


def request_of(builder: Any, wanted: tuple[str, ...] | None = None) -> Request:
    """For this process, or else for the `wanted` archs."""
    if not (op := describe(builder)).on_gpu:
        return Request(op, ())
    return Request(op, archs.targets(), archs.usable()) if wanted is None else Request(op, wanted)


def request_ahead_of_time(builder: Any, wanted: tuple[str, ...] = ()) -> Request:
    return request_of(builder, (wanted or archs.targets(ahead_of_time=True)) if facts_of(builder.name).on_gpu else ())


def prebuilt(request: Request, explain: bool = False) -> Path | None:
    """The library that pip installed for this op, if it serves."""
    if not sys.modules.get("deepspeed"):
        return None
    stem = str(Path(sys.modules["deepspeed"].__path__[0], *request.op.import_name.split(".")[1:]))
    path = next(filter(Path.is_file, (Path(stem + suffix) for suffix in importlib.machinery.EXTENSION_SUFFIXES)), None)
    if path and (fault := _fault_of(path, request)):
        if explain:
            warn(f"not using the prebuilt {request.op.name}: {fault}")
        return None
    return path


def _fault_of(path: Path, request: Request) -> str | None:
    if not (label := read_label(path)):
        return "it was built without our fixes, or has been changed since"
    if label.key != request.key:
        return f"it was built for other sources, fixes, torch or CPU ({label.description})"
    return None if archs.covers(label.archs, request.must_run_on) else f"it was built for {', '.join(label.archs)}"


def load(builder: Any, use_prebuilt: bool) -> ModuleType:
    if builder.name not in _modules:
        if facts_of(builder.name).unsupported:
            raise CompatError(why_unsupported(builder.name))
        request = request_of(builder)
        path = prebuilt(request, explain=True) if use_prebuilt else None
        try:
            _modules[builder.name] = import_library(builder.name, path) if path else request.load()
        except CompatError as error:
            raise CompatError(why_unsupported(builder.name) or str(error)) from None
    return _modules[builder.name]
