"""Says that an op needs a GPU, where DeepSpeed has taken its CPU back end for want of one.

Without it: `This op had not been implemented on CPU backend`.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch

from ..messages import CompatError


class NoGpuError(CompatError, ValueError):
    """DeepSpeed catches its own ValueError where it has a fallback."""


def apply(module: ModuleType) -> None:
    original = module.NotImplementedBuilder.load

    @functools.wraps(original)
    def load(builder: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.cuda.is_available():  # the user chose the CPU
            return original(builder, *args, **kwargs)
        raise NoGpuError("This op needs a GPU, and torch sees none. Run `ds-rocm-compat doctor`.")

    module.NotImplementedBuilder.load = load
