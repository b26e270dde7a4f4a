"""Decides where the inference engine puts a model, and keeps it from wiping weights on the way."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ...fixes.python.patching import nothing, shadowed
from ..ranks import is_parallel


def is_dispatched(model: nn.Module) -> bool:
    """Whether accelerate, or the app, has given each of its parts a place. An offloaded weight looks unset."""
    gpus = {weight.device for weight in model.parameters() if weight.is_cuda}
    return len(gpus) > 1 or any("_hf_hook" in vars(module) for module in model.modules())


def gpu_for(model: nn.Module) -> torch.device:
    """Its own, unless a launcher has chosen one."""
    if "LOCAL_RANK" in os.environ:
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    own = (weight.device for weight in model.parameters() if weight.is_cuda)
    return next(own, None) or torch.device("cuda", torch.cuda.current_device())


@contextmanager
def placing(model: nn.Module, config: Any) -> Iterator[None]:
    """Around the engine's constructor, which ends with `to`, or with `to_empty` if the first weight is unset."""
    with ExitStack() as during:
        if is_dispatched(model):
            during.enter_context(shadowed(model, to=nothing, to_empty=nothing))
        else:
            during.enter_context(shadowed(model, to_empty=functools.partial(_allocate_unset, model, config)))
            # The engine takes the current GPU. That is the right one only where a launcher chose it.
            devices = {weight.device for weight in model.parameters()}
            if len(devices) == 1 and "LOCAL_RANK" not in os.environ and not is_parallel(config):
                during.enter_context(torch.cuda.device_of(next(model.parameters())))
        yield


def _allocate_unset(model: Any, config: Any, device: Any) -> None:
    """For weights that the app loads afterwards. Those that have values keep them."""
    model._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device))
    if hasattr(model, "tie_weights") and not is_parallel(config):
        model.tie_weights()
