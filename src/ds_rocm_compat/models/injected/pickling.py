"""Lets DeepSpeed's layers, which hold functions of the op, be pickled.

Without it: `cannot pickle 'PyCapsule' object`.
"""

from __future__ import annotations

import sys
from types import BuiltinFunctionType, ModuleType
from typing import Any, NamedTuple


class _Function(NamedTuple):
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self.name,)


def _find(name: str) -> Any:
    base = sys.modules["deepspeed.ops.transformer.inference.op_binding.base"].BaseOp
    return getattr(base(None).inference_module, name)  # which loads the op


def apply(module: ModuleType) -> None:
    def __getstate__(op: Any) -> dict[str, Any]:
        def is_of_the_op(value: Any) -> bool:
            return type(value) is BuiltinFunctionType and getattr(op.inference_module, value.__name__, None) is value

        return {name: _Function(value.__name__) if is_of_the_op(value) else value for name, value in vars(op).items()}

    module.BaseOp.__getstate__ = __getstate__
