"""Makes `backward()` raise where it would pass through code that has no gradients, or wrong ones."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..messages import CompatError


class _NoBackward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, result: Tensor, *sources: Tensor) -> Tensor:
        return result.clone()  # the model may go on to change it in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> None:
        raise CompatError(
            "init_inference has replaced this model's layers with ones that compute no gradients. "
            "Train a model that has not been through it."
        )


def without_backward(result: Tensor, *sources: Tensor | None) -> Tensor:
    """`result`, which raises in `backward()` if any of the tensors that it came from needs a gradient."""
    needing = [source for source in sources if source is not None and source.requires_grad]
    return _NoBackward.apply(result, *needing) if needing and torch.is_grad_enabled() else result


def input_without_backward(block: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A forward pre-hook. With no gradients it does nothing."""
    return (without_backward(args[0], args[0]), *args[1:]) if args and torch.is_tensor(args[0]) else args
