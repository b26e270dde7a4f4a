"""transformers 5.27 swaps the Hub's kernels into a model as it loads it. Ours need the model's own code."""

from __future__ import annotations

from torch import nn

from .families import family_of
from .layer_families import layer_family_of


def take_out(model: nn.Module) -> None:
    """From a family that we have kernels for. Kernels that the app chose itself may compute anything, and stay."""
    for part in model.modules():
        if vars(part).get("_use_kernels") and hasattr(part, "reset_kernels") and part.kernel_config is None:
            if any(family_of(module) or layer_family_of(module) for module in part.modules()):
                part.reset_kernels()
