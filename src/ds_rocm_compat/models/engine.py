"""Chooses a model's route before the inference engine changes anything, and keeps the engine from harming it.

Without it: unset weights after `checkpoint=`, and errors that grow with the length of the text.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch

from ..messages import CompatError
from ..system.stack import minor_of
from . import checkpoint, fused, injection
from .bound import is_enabled
from .families import family_of
from .layer_families import layer_family_of
from .stack import TYPES, Unsupported
from .twins import compute_meta_buffers


def apply(module: ModuleType) -> None:
    engine_class = module.InferenceEngine
    initialise, convert = engine_class.__init__, engine_class._convert_to_dtype

    @functools.wraps(initialise)
    def __init__(engine: Any, model: Any, config: Any) -> None:
        if config.dtype not in (None, *TYPES):
            raise CompatError(
                f"DeepSpeed's inference does not work in {config.dtype}. Use float16, bfloat16 or float32."
            )
        if not isinstance(model, torch.nn.Module):  # a pipeline of diffusers
            initialise(engine, model, config)
            return
        is_fused = _suits_the_fused_route(model, config)
        with ExitStack() as during:
            during.enter_context(_on_its_own_gpu(model, config))
            during.enter_context(_weights_and_buffers(model, config))
            if is_fused:  # the engine still converts the model, and moves it
                during.enter_context(_without_injection(engine, config))
            initialise(engine, model, config)
        if is_fused:
            fused.fuse(model)
        if hasattr(model, "generate"):  # the engine's own refuses beams and long prompts, for upstream's KV cache
            engine.generate = functools.partial(_generate, model)

    @functools.wraps(convert)
    def _convert_to_dtype(engine: Any, *args: Any, **kwargs: Any) -> None:
        kept = _exact_buffers(engine.module) if isinstance(engine.module, torch.nn.Module) else []
        convert(engine, *args, **kwargs)
        for owner, buffers in kept:
            owner._buffers.update(buffers)

    engine_class.__init__, engine_class._convert_to_dtype = __init__, _convert_to_dtype
    engine_class.remove_mask_prepare_for_bloom = lambda engine: None  # the model's own blocks need that mask


def _is_parallel(config: Any) -> bool:
    return bool(config.tensor_parallel.tp_size > 1 or config.tensor_parallel.mpu)


def _suits_the_fused_route(model: Any, config: Any) -> bool:
    return bool(
        is_enabled()
        and config.replace_with_kernel_inject
        and torch.cuda.is_available()
        and fused.bodies_in(model)
        and not (_is_parallel(config) or config.injection_policy or config.save_mp_checkpoint_path)
        and (not config.checkpoint or checkpoint.files_of(config) is not None)
    )


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    return model.generate(*args, **kwargs)


@contextmanager
def _changed(config: Any, name: str, value: object) -> Iterator[None]:
    original = getattr(config, name)
    setattr(config, name, value)
    try:
        yield
    finally:
        setattr(config, name, original)


def _without_injection(engine: Any, config: Any) -> Any:
    if minor_of(sys.modules["deepspeed"].__version__) != (0, 8):
        return _changed(config, "replace_with_kernel_inject", False)
    vars(engine)["_apply_injection_policy"] = _nothing  # with the setting off, 0.8 would try to split the model
    return ExitStack()


def _nothing(*arguments: Any) -> None:
    pass


def _on_its_own_gpu(model: Any, config: Any) -> Any:
    """The engine moves a model to the current GPU. That is the right one only where a launcher chose it."""
    devices = {weight.device for weight in model.parameters()}
    stays = len(devices) == 1 and "LOCAL_RANK" not in os.environ and not _is_parallel(config)
    return torch.cuda.device_of(next(model.parameters())) if stays else ExitStack()


def _exact_buffers(model: Any) -> list[tuple[Any, dict[str, Any]]]:
    """Those that their modules convert as they use them. In 16 bits, rotary frequencies turn late tokens wrongly.

    Any other has to match the weights' dtype, as after `model.half()`.
    """
    known = {type(module).__module__ for module in model.modules() if family_of(module) or layer_family_of(module)}
    return [
        (module, dict(module._buffers))
        for module in model.modules()
        if type(module).__module__ in known or any("inv_freq" in name for name in module._buffers)
    ]


@contextmanager
def _weights_and_buffers(model: Any, config: Any) -> Iterator[None]:
    """Loads the checkpoint. Where the engine must, it is kept from leaving a weight or a buffer unset."""
    files = checkpoint.files_of(config) if config.checkpoint else None
    if config.save_mp_checkpoint_path or (config.checkpoint and files is None):
        _require_layers(model, config)
    was_meta = any(weight.is_meta for weight in model.parameters())
    compute_meta_buffers(model)
    matches = [] if files is None else checkpoint.match(model, files)
    # Without its layers, DeepSpeed's tensor parallelism loads a part of each weight and never holds them all.
    loads_here = files is not None and (config.replace_with_kernel_inject or not _is_parallel(config))
    with ExitStack() as during:
        if loads_here:
            checkpoint.load(matches, config.dtype)
            during.enter_context(_changed(config, "checkpoint", None))
        del matches
        if was_meta and not loads_here:
            vars(model)["to_empty"] = functools.partial(_to_empty, model, config)
            during.callback(vars(model).pop, "to_empty")
        yield


def _require_layers(model: Any, config: Any) -> None:
    try:
        if config.replace_with_kernel_inject:
            injection.proved_body(model, config, will_load=bool(config.checkpoint))
        elif config.checkpoint and checkpoint.files_of(config) is None:
            raise Unsupported("replace_with_kernel_inject is off")
    except Unsupported as reason:
        raise injection.needs_layers(reason) from None


def _to_empty(model: Any, config: Any, device: Any) -> None:
    """The engine's last step for a model that is still on the meta device."""
    if config.checkpoint:
        unset = next(name for name, weight in model.named_parameters() if weight.is_meta)
        raise CompatError(f"DeepSpeed has not loaded {unset} from the checkpoint.")
    kept = [
        (module, {name: value for name, value in module._buffers.items() if value is not None and not value.is_meta})
        for module in model.modules()
    ]
    type(model).to_empty(model, device=device)
    for module, buffers in kept:
        module._buffers.update({name: value.to(device) for name, value in buffers.items()})
    if hasattr(model, "tie_weights") and not _is_parallel(config):
        model.tie_weights()
