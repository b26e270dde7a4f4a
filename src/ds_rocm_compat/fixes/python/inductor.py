"""Lets torch's inductor be imported with no GPU, where some builds of 2.6 ask Triton for the GPU's options.

Without it: `No HIP GPUs are available` from `import deepspeed`, or from `torch.compile` on the CPU.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch


def apply(module: ModuleType) -> str | None:
    original = getattr(module, "get_backend_options", None)
    if not original:
        return "this torch does not ask"

    @functools.wraps(original)
    def get_backend_options(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except RuntimeError:
            if torch.cuda.is_available():
                raise
            return {}  # its callers have defaults, and no GPU kernel will be made

    module.get_backend_options = get_backend_options  # type: ignore[attr-defined]
    return None
