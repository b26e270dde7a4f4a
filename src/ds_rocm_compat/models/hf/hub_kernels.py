"""transformers 5.27 swaps the Hub's kernels into a model as it loads it. Ours need the model's own code."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn


def take_out(model: nn.Module, has_our_kernels: Callable[[nn.Module], object]) -> None:
    """Kernels that the app chose itself may compute anything, and stay."""
    for part in model.modules():
        if vars(part).get("_use_kernels") and hasattr(part, "reset_kernels") and part.kernel_config is None:
            if any(map(has_our_kernels, part.modules())):
                part.reset_kernels()
