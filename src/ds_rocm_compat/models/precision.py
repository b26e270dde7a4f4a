"""How far two ways of computing a model's hidden states may differ."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# A model's own code rounds at every operator, and kernels do not.
ALLOWED_IN_16_BITS = {torch.float16: 0.02, torch.bfloat16: 0.15}


def autocast_dtype() -> torch.dtype | None:
    if not torch.is_autocast_enabled():
        return None
    return torch.get_autocast_dtype("cuda") if hasattr(torch, "get_autocast_dtype") else torch.get_autocast_gpu_dtype()


def allowed_difference(dtypes: Iterable[torch.dtype | None], in_fp32: float) -> float:
    floor = ALLOWED_IN_16_BITS[torch.float16] if fp32_matmuls_are_rounded() else in_fp32
    return max(ALLOWED_IN_16_BITS.get(dtype, floor) for dtype in dtypes)


def fp32_matmuls_are_rounded() -> bool:
    """By trying one: torch has several switches for TF32, and raises when they are mixed."""
    values = torch.full((64, 64), 1 + 2**-16, dtype=torch.float32, device="cuda")
    with torch.autocast("cuda", enabled=False):
        return bool((values @ values)[0, 0] == 64)


def difference(got: Tensor, wanted: Tensor) -> float:
    """Of the token that differs most, relative to its length. NaN if either has one."""
    return float(differences(got, wanted).max())


def differences(got: Tensor, wanted: Tensor) -> Tensor:
    """Of each token, relative to its length."""
    got, wanted = got.float().cpu(), wanted.float().cpu()
    return (got - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp_min(1e-30)
