"""Builds a transformers model again from its configuration, with no weights."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


def is_transformers_model(module: nn.Module) -> bool:
    """Remote code too. Its constructor takes a configuration alone, which an app's own subclass may not."""
    return type(module).__module__.startswith("transformers") and hasattr(type(module), "base_model")


def weightless_twin(model: Any) -> Any:
    """Its parameters are on the meta device, and its buffers on the CPU."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        return nn.Parameter(weight.to("meta")) if threading.get_ident() == thread and not weight.is_meta else None

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), torch.device("cpu"):
        with torch.random.fork_rng(devices=[]):
            return type(model)(copy.deepcopy(model.config))


def constants(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Buffers, and tensors that are plain attributes."""
    for holder in (module._buffers, vars(module)):
        yield from ((holder, name) for name, value in holder.items() if isinstance(value, torch.Tensor))


def compute_meta_buffers(model: nn.Module) -> None:
    """Gives values to those that a model made on the meta device lacks, such as rotary frequencies."""
    for part in reversed(list(model.modules())):  # the innermost first: an app's own model may take other arguments
        is_unset = (holder[name].is_meta for module in part.modules() for holder, name in constants(module))
        if is_transformers_model(part) and any(is_unset):
            twins = dict(weightless_twin(part).named_modules())
            for path, module in part.named_modules():
                for holder, name in constants(module):
                    if holder[name].is_meta and hasattr(twins.get(path), name):
                        holder[name] = getattr(twins[path], name)
