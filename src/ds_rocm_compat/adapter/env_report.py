"""Makes `ds_report` call an op installed only if `load()` would use it."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from .. import archs
from ..messages import CompatError
from .describe import describe, is_built_by_us
from .loading import has_usable_prebuilt


def mend(module: ModuleType) -> None:
    original = module.op_report

    @functools.wraps(original)
    def op_report(*args: Any, **kwargs: Any) -> Any:
        for name, builder in module.ALL_OPS.items():
            if module.installed_ops.get(name) and is_built_by_us(builder):
                module.installed_ops[name] = _is_usable(builder)
        return original(*args, **kwargs)

    module.op_report = op_report  # type: ignore[attr-defined]


def _is_usable(builder: Any) -> bool:
    try:
        op = describe(builder)
        return has_usable_prebuilt(op, (archs.requested() or archs.detected()) if op.on_gpu else ())
    except CompatError:
        return False
