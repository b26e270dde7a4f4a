"""Adds Llama's attention output to the residual once, where DeepSpeed 0.15.2 and later add it twice.

Without it: wrong results for a program that builds DeepSpeed's Llama layer itself.
"""

from __future__ import annotations

import functools
from types import ModuleType, SimpleNamespace
from typing import Any


def apply(module: ModuleType) -> str | None:
    original = module.ResidualAddOp.forward
    if _leaves_it_to_the_kernel(original):
        return "this DeepSpeed adds it once"

    @functools.wraps(original)
    def forward(op: Any, hidden_state: Any, residual: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(op.inference_module, "__attend__") and op.config.norm_type.name == "RMSNorm":
            return op.inference_module._vector_add(residual, hidden_state, 1.0 / op.config.mp_size)
        return original(op, hidden_state, residual, *args, **kwargs)

    module.ResidualAddOp.forward = forward
    return None


def _leaves_it_to_the_kernel(forward: Any) -> bool:
    """`rms_mlp_gemm` has added it in place. This tries the method on numbers, and if that fails, we stand in."""
    adders = dict.fromkeys(("vector_add", "_vector_add"), lambda a, b, share: a * share + b)
    op = SimpleNamespace(config=SimpleNamespace(mp_size=1), residual_add_func=print, **adders)
    try:
        return bool(forward(op, hidden_state=1, residual=2, add_bias=False, attention_output=4) == 3)
    except Exception:
        return False
