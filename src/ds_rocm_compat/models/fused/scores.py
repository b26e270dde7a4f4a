"""The kernels that work on a token's scores, [batch, vocabulary], before `generate` samples from them."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .abi import abi_of, launch_on, stream_of

LARGEST_VOCABULARY = 1 << 24  # the kernels count in fp32


def are_supported(text: Tensor, scores: Tensor) -> bool:
    return bool(
        type(text) is type(scores) is Tensor
        and (text.dtype, scores.dtype, text.dim(), scores.dim()) == (torch.int64, torch.float32, 2, 2)
        and scores.is_cuda
        and text.device == scores.device
        and 0 < text.shape[0] == scores.shape[0]
        and 0 < scores.shape[1] <= LARGEST_VOCABULARY
        and not scores.requires_grad
    )


def largest_top(kernels: ModuleType) -> int:
    return int(abi_of(kernels).constants["kLargestTop"])


def penalise(kernels: ModuleType, scores: Tensor, text: Tensor, penalty: float, temperature: float) -> Tensor:
    text = text.contiguous()
    settings = abi_of(kernels).Penalty(
        text=text.data_ptr(), length=text.shape[1], penalty=penalty, temperature=temperature
    )
    return _run(kernels, kernels.penalise, scores, settings)


def keep_top(kernels: ModuleType, scores: Tensor, count: int, probability: float | None, fewest: int) -> Tensor:
    """Top-k, and then top-p unless `probability` is None."""
    top = scores.topk(min(count, scores.shape[1]))[0].contiguous()
    share = -1 if probability is None else 1 - probability
    return _run(
        kernels,
        kernels.keep_top,
        scores,
        abi_of(kernels).Cut(top=top.data_ptr(), count=top.shape[1], share=share, fewest=fewest),
    )


def _run(kernels: ModuleType, kernel: Callable[..., None], scores: Tensor, settings: Any) -> Tensor:
    scores, (batch, vocabulary) = scores.contiguous(), scores.shape
    result, stream = torch.empty_like(scores), stream_of(scores.device)
    rows = abi_of(kernels).Scores(
        given=scores.data_ptr(), out=result.data_ptr(), batch=batch, vocabulary=vocabulary, stream=stream
    )
    launch_on(scores.device, kernel, rows, settings)
    return result
