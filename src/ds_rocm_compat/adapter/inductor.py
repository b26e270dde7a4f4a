"""Lets torch's inductor be imported on a ROCm machine with no GPU.

Some torch 2.6 builds ask Triton for the current GPU's options at import time. That breaks
`torch.compile` on the CPU, and `import deepspeed` from 0.16.6 on.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch


def mend(module: ModuleType) -> None:
    original = getattr(module, "get_backend_options", None)
    if not original:
        return

    @functools.wraps(original)
    def get_backend_options(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except RuntimeError:
            if torch.cuda.is_available():
                raise
            return {}  # its callers have defaults, and no GPU kernel will be made

    module.get_backend_options = get_backend_options  # type: ignore[attr-defined]
