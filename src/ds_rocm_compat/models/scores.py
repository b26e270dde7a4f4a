"""The kernels that work on a token's scores, [batch, vocabulary], before `generate` samples from them."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from .stack import launch_on

LARGEST_TOP = 1024  # as in csrc/kernels/sampling.h
LARGEST_VOCABULARY = 1 << 24  # the kernels count in fp32


def are_served(text: Tensor, scores: Tensor) -> bool:
    return bool(
        type(text) is type(scores) is Tensor
        and (text.dtype, scores.dtype, text.dim(), scores.dim()) == (torch.int64, torch.float32, 2, 2)
        and scores.is_cuda
        and text.device == scores.device
        and 0 < text.shape[0] == scores.shape[0]
        and 0 < scores.shape[1] <= LARGEST_VOCABULARY
        and not scores.requires_grad
    )


def penalise(kernels: ModuleType, scores: Tensor, text: Tensor, penalty: float, temperature: float) -> Tensor:
    return _run(kernels.penalise, scores, text.contiguous(), penalty, temperature)


def keep_top(kernels: ModuleType, scores: Tensor, count: int, probability: float | None, fewest: int) -> Tensor:
    """Top-k, and then top-p unless `probability` is None."""
    top = scores.topk(min(count, scores.shape[1]))[0].contiguous()
    return _run(kernels.keep_top, scores, top, -1 if probability is None else 1 - probability, fewest)


def _run(kernel: Callable[..., None], scores: Tensor, rows: Tensor, *settings: float) -> Tensor:
    scores = scores.contiguous()
    result = torch.empty_like(scores)
    arrays = (scores.data_ptr(), result.data_ptr(), *scores.shape), (rows.data_ptr(), rows.shape[1], *settings)
    launch_on(scores.device, kernel, *arrays)
    return result
