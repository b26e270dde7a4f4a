"""Keeps Llama's attention output from being added twice.

The `rms_mlp_gemm` kernel adds it to the residual in place. Since 0.15.2, DeepSpeed's Python adds
it again, to suit the fallback that other accelerators use.
"""

from __future__ import annotations

import functools
import inspect
from types import ModuleType
from typing import Any


def mend(module: ModuleType) -> None:
    original = module.ResidualAddOp.forward
    if "self.vector_add(residual + attention_output, " not in inspect.getsource(original):
        return

    @functools.wraps(original)
    def forward(op: Any, hidden_state: Any, residual: Any, *args: Any, **kwargs: Any) -> Any:
        has_kernels = hasattr(op.inference_module, "__lend_kv_cache__")
        if has_kernels and op.config.norm_type.name == "RMSNorm":
            return op.vector_add(residual, hidden_state, 1.0 / op.config.mp_size)
        return original(op, hidden_state, residual, *args, **kwargs)

    module.ResidualAddOp.forward = forward
