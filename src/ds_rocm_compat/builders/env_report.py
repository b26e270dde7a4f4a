"""Makes `ds_report` call an op installed only if `load()` would use it.

Without it: a stale prebuilt op is reported as installed.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from ..messages import CompatError
from ..system import archs
from .describe import is_built_by_us
from .loading import prebuilt, request_of


def apply(module: ModuleType) -> None:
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
        return bool(prebuilt(request_of(builder, archs.usable() or archs.requested())))
    except CompatError:
        return False
