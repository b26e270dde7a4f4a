"""Chooses a model's route, before DeepSpeed's InferenceEngine changes anything."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from . import fused
from .bound import is_enabled
from .stack import TYPES


def mend(module: ModuleType) -> None:
    engine_class = module.InferenceEngine
    initialise, convert = engine_class.__init__, engine_class._convert_to_dtype

    @functools.wraps(initialise)
    def __init__(engine: Any, model: Any, config: Any) -> None:
        if not _suits_the_fused_route(model, config):
            initialise(engine, model, config)
            return
        config.replace_with_kernel_inject = False  # the engine still converts the model, and moves it
        try:
            initialise(engine, model, config)
        finally:
            config.replace_with_kernel_inject = True
        if hasattr(model, "generate"):  # the engine's own refuses what DeepSpeed's layers cannot do
            engine.generate = functools.partial(_generate, model)
        fused.fuse(model)

    @functools.wraps(convert)
    def _convert_to_dtype(engine: Any, *args: Any, **kwargs: Any) -> None:
        with _exact_frequencies(engine.module):
            convert(engine, *args, **kwargs)

    engine_class.__init__, engine_class._convert_to_dtype = __init__, _convert_to_dtype


def _suits_the_fused_route(model: Any, config: Any) -> bool:
    parallel = config.tensor_parallel
    return bool(
        is_enabled()
        and fused.bodies_in(model)
        and config.replace_with_kernel_inject
        and config.dtype in (None, *TYPES)
        and parallel.tp_size == 1
        and not (parallel.mpu or config.injection_policy or config.checkpoint or config.save_mp_checkpoint_path)
    )


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    return model.generate(*args, **kwargs)


@contextmanager
def _exact_frequencies(model: Any) -> Iterator[None]:
    """Rounded to 16 bits, rotary frequencies put late tokens at the wrong angle."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    kept = [
        (module, {name: buffer for name, buffer in module._buffers.items() if "inv_freq" in name}) for module in modules
    ]
    yield
    for module, buffers in kept:
        module._buffers.update(buffers)
