"""Converts a model to a dtype, as transformers would have loaded it in that dtype."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..fused.families import family_of
from ..fused.quantized_linear import QuantizedLinear
from ..hf.interface import release
from ..hf.twins import is_transformers_model
from ..injected.families import layer_family_of

METHODS = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float32: "float"}


def convert(model: nn.Module, dtype: torch.dtype) -> None:
    kept = [(holder, name, holder[name].data, wanted) for holder, name, wanted in _exceptions(model, dtype)]
    getattr(model, METHODS[dtype])()  # which an app may have overridden
    for holder, name, values, wanted in kept:
        if isinstance(holder[name], nn.Parameter):
            holder[name].data = values.to(wanted)
        else:
            holder[name] = values.to(wanted)


def _exceptions(model: nn.Module, dtype: torch.dtype) -> Iterator[tuple[dict[str, Any], str, torch.dtype]]:
    """Each tensor that must not become `dtype`, by the table that holds it, with the dtype that it needs."""
    if dtype == torch.float32:
        return
    in_fp32 = set(_fp32_names(model, dtype))
    known = {type(module).__module__ for module in model.modules() if family_of(module) or layer_family_of(module)}
    for path, module in model.named_modules():
        # These convert their buffers as they use them. In 16 bits, rotary frequencies turn late tokens wrongly.
        has_exact_buffers = type(module).__module__ in known or any("inv_freq" in name for name in module._buffers)
        has_exact_buffers |= type(module) is QuantizedLinear
        for holder in (module._parameters, module._buffers):
            for name, tensor in holder.items():
                if tensor is None or not tensor.is_floating_point():
                    continue
                if f"{path}.{name}".lstrip(".") in in_fp32:
                    yield holder, name, torch.float32
                elif has_exact_buffers and holder is module._buffers:
                    yield holder, name, tensor.dtype


def _fp32_names(model: nn.Module, dtype: torch.dtype) -> Iterator[str]:
    for path, part in model.named_modules():
        names = [name for name, _ in _tensors(part)] if hasattr(type(part), "_keep_in_fp32_modules") else []
        found = {name for pattern in _kept_patterns(part, dtype) for name in names if re.search(pattern, name)}
        if is_transformers_model(part) and not (family_of(part) or layer_family_of(part)):
            found.update(_made_in_fp32(part, dtype))
        yield from (f"{path}.{name}".lstrip(".") for name in found)


def _tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]


def _kept_patterns(part: Any, dtype: torch.dtype) -> list[str]:
    """The modules that would overflow fp16, and those that no 16 bits can serve."""
    names = [*(getattr(part, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype == torch.float16:
        names += getattr(part, "_keep_in_fp32_modules", None) or ()
    if names and release() >= (5, 0):
        return [name.replace("*", ".*") for name in names]
    return [rf"(^|\.){name}($|\.)" for name in names]


def _made_in_fp32(part: Any, dtype: torch.dtype) -> list[str]:
    """The tensors that the model's constructor makes in fp32 whatever the dtype, such as a router's bias."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        # A model that needs other arguments, or real values, is converted by its lists alone.
        with suppress(Exception), torch.device("meta"), torch.random.fork_rng(devices=[]):
            config = copy.deepcopy(part.config)
            _set_dtype(config, dtype)
            return [name for name, tensor in _tensors(type(part)(config)) if tensor.dtype == torch.float32]
        return []
    finally:
        torch.set_default_dtype(default)


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    """A composite model makes each of its parts in the dtype of that part's configuration."""
    for name, value in vars(config).items():
        if name in ("dtype", "torch_dtype"):
            vars(config)[name] = dtype
        elif hasattr(value, "model_type"):
            _set_dtype(value, dtype)
