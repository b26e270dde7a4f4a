"""The fused route without DeepSpeed."""

from __future__ import annotations

from typing import Any

import torch

from ..messages import CompatError, warn
from . import fused, quantized
from .engines.conversion import convert
from .engines.placement import gpu_for, is_dispatched
from .fused.bound import VARIABLE
from .fused.families import NO_KNOWN_FAMILY
from .hf import hub_kernels
from .report import Report, Route
from .unsupported import Unsupported

BITS = {"int8": 8, "int4": 4}


def accelerate(model: Any, weights: str | None = None) -> Report:
    name = type(model).__name__
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"accelerate takes a torch module, such as a pipeline's `model`, and not a {name}.")
    bits = BITS.get(str(weights).strip().lower().removeprefix("torch."))
    if weights is not None and not bits:
        raise ValueError(f'weights can be "int8" or "int4", and not {weights!r}.')
    if reason := _why_off():
        if bits:
            warn(f"nothing in {name} was quantized, because {reason}")
        return Report((Route(name, reason),))
    was_quantized = quantized.has_foreign_layers(model)
    if refusals := _repack(model):
        return Report(refusals)
    if bits and was_quantized:
        warn(f"nothing more in {name} was quantized, because some of it came quantized")
    elif bits:
        _quantize(model, bits)
    if not fused.bodies_in(model):
        route = Route(name, NO_KNOWN_FAMILY)
        warn(str(route))
        return Report((route,))
    hub_kernels.take_out(model, fused.family_of)
    return Report(fused.fuse(model))


def _repack(model: Any) -> tuple[Route, ...]:
    """Says why not, if that leaves no body for the fused route."""
    refusals, bodies = [], set(fused.bodies_in(model))
    for part in filter(fused.bodies_in, quantized.foreign_models(model)):
        try:
            quantized.repack_model(part)
        except Unsupported as reason:
            refusals.append(Route(type(part).__name__, str(reason)))
            warn(str(refusals[-1]))
            bodies -= set(fused.bodies_in(part))
    return () if bodies else tuple(refusals)


def _quantize(model: Any, bits: int) -> None:
    if is_dispatched(model):
        raise CompatError(f"{type(model).__name__} cannot be quantized, because its parts have their own devices.")
    quantized.require_quantizable(model)
    device, dtype = gpu_for(model), quantized.activation_dtype(model)
    quantized.quantize(model, bits, device)
    convert(model, dtype)
    model.to(device)


def _why_off() -> str:
    """Nothing is logged for these, so that an app can ship the call to all its users."""
    if not torch.version.hip:
        return "this torch is not built for ROCm"
    if not fused.is_enabled():
        return f"DS_ROCM_COMPAT or {VARIABLE} is off, or this is not Linux"
    return "" if torch.cuda.is_available() else "torch sees no GPU; run `ds-rocm-compat doctor`"
