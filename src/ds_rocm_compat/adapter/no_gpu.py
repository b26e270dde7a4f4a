"""With no GPU in sight, DeepSpeed takes its CPU back end, and then blames that for each op that it lacks."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch

from ..messages import CompatError


class NoGpuError(CompatError, ValueError):
    """DeepSpeed catches its own ValueError where it has a fallback."""


def mend(module: ModuleType) -> None:
    original = module.NotImplementedBuilder.load

    @functools.wraps(original)
    def load(builder: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.cuda.is_available():  # the user chose the CPU
            return original(builder, *args, **kwargs)
        raise NoGpuError("This op needs a GPU, and torch sees none. Run `ds-rocm-compat doctor`.")

    module.NotImplementedBuilder.load = load
