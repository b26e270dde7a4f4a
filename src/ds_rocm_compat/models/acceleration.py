"""The fused route without DeepSpeed."""

from __future__ import annotations

from typing import Any

import torch

from ..messages import warn
from . import fused
from .fused.bound import VARIABLE
from .fused.families import FAMILIES
from .hf import hub_kernels
from .report import Report, Route


def accelerate(model: Any) -> Report:
    name = type(model).__name__
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"accelerate takes a torch module, such as a pipeline's `model`, and not a {name}.")
    if reason := _why_off():
        return Report((Route(name, reason),))
    if not fused.bodies_in(model):
        titles = ", ".join(family.title for family in FAMILIES.values())
        route = Route(name, f"it holds none of these models from transformers: {titles}")
        warn(str(route))
        return Report((route,))
    hub_kernels.take_out(model, fused.family_of)
    return Report(fused.fuse(model))


def _why_off() -> str:
    """Nothing is logged for these, so that an app can ship the call to all its users."""
    if not torch.version.hip:
        return "this torch is not built for ROCm"
    if not fused.is_enabled():
        return f"DS_ROCM_COMPAT or {VARIABLE} is off, or this is not Linux"
    return "" if torch.cuda.is_available() else "torch sees no GPU; run `ds-rocm-compat doctor`"
