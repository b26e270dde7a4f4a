"""The steps of a stack that have work for the matrix cores. The kernels call back for them, and torch does them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..system.stack import minor_of

# The fused attention of these releases gives every sequence the first one's mask.
HAS_ONE_MASK_FOR_A_BATCH = bool(torch.version.hip) and minor_of(torch.__version__) in ((2, 5), (2, 6))
PROJECTION = 1  # among a layer's products
QUERIES_AT_ONCE = 1024  # where scores or a mask are held for each, so that memory grows with the keys alone
WeightsOf = Callable[[int, int], Sequence[Tensor]]  # by layer and product, as [outputs, inputs]


class PromptAttention:
    """The kernels leave the keys and values in the cache, and the queries in `queries`. All have padded heads."""

    def __init__(
        self, queries: Tensor, cache: Sequence[Tensor], head_size: int, scales: Sequence[float], mask: Tensor | None
    ) -> None:
        self.queries, self._cache, self._head_size, self._scales = queries, cache, head_size, scales
        tokens = queries.shape[2]
        self._mask, self._past = None if mask is None else mask.bool()[:, None, None], cache[0].shape[2] - tokens
        self._is_plain = mask is None and not self._past
        self._is_whole = tokens <= QUERIES_AT_ONCE or (self._is_plain and _has_fused_attention(queries))
        self._whole_mask = self._visible(0, tokens) if self._is_whole and not self._is_plain else None

    def __call__(self, layer: int) -> Tensor:
        """As [batch, tokens, heads, head size]."""
        keys, values = self._cache[2 * layer : 2 * layer + 2]
        if (group := self.queries.shape[1] // keys.shape[1]) > 1:
            keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
        scale = self._scales[layer]
        if self._is_whole:
            attended = _attend(self.queries, keys, values, self._whole_mask, scale)
        else:
            attended = self._in_parts(keys, values, scale)
        return (attended if attended.shape[3] == self._head_size else attended[..., : self._head_size]).transpose(1, 2)

    def _in_parts(self, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """The longest first, so that the allocator can give the others its memory."""
        attended, tokens = torch.empty_like(self.queries), self.queries.shape[2]
        for first in reversed(range(0, tokens, QUERIES_AT_ONCE)):
            end = min(first + QUERIES_AT_ONCE, tokens)
            seen = slice(self._past + end)
            attended[:, :, first:end] = _attend(
                self.queries[:, :, first:end], keys[:, :, seen], values[:, :, seen], self._visible(first, end), scale
            )
        return attended

    def _visible(self, first: int, end: int) -> Tensor:
        """The keys that these queries see, up to the last one's own."""
        keys = self._past + end
        visible = torch.ones(end - first, keys, dtype=torch.bool, device=self.queries.device).tril(self._past + first)
        if self._mask is None:
            return visible
        visible = visible & self._mask[..., :keys]
        return visible | ~visible.any(-1, keepdim=True)  # padding that saw nothing would be NaN


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """With no mask, it is causal."""
    if HAS_ONE_MASK_FOR_A_BATCH and mask is not None and mask.dim() == 4 and len(mask) > 1:
        sequences = zip(queries.split(1), keys.split(1), values.split(1), mask.split(1))
        return torch.cat([F.scaled_dot_product_attention(*sequence, scale=scale) for sequence in sequences])
    return F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=mask is None, scale=scale)


def right_for_padding() -> AbstractContextManager[Any]:
    """Meanwhile, the model's own code can judge ours on a padded batch."""
    if not HAS_ONE_MASK_FOR_A_BATCH:
        return nullcontext()
    from torch.nn.attention import SDPBackend, sdpa_kernel

    without_the_fault: AbstractContextManager[Any] = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])
    return without_the_fault


def _has_fused_attention(queries: Tensor) -> bool:
    """A Radeon has none with older releases of torch."""
    return bool(torch._fused_sdp_choice(queries, queries, queries, is_causal=True) > 0)


class Products:
    """The kernels leave each product's operand in `room`. In a prompt, the projection's is the attention's result."""

    def __init__(self, room: Tensor, rows: int, weights_of: WeightsOf, attention: PromptAttention | None) -> None:
        self._room, self._rows, self._weights_of, self._attention = room, rows, weights_of, attention
        self._operands: dict[int, Tensor] = {}
        self._sums: list[Tensor] = []  # kept until the kernel that reads them has been launched

    def __call__(self, layer: int, product: int) -> tuple[int, ...]:
        self._sums.clear()
        weights = self._weights_of(layer, product)
        operand = self._operand(layer, product, weights[0].shape[1])
        self._sums = [F.linear(operand, weight) for weight in weights]
        return tuple(sums.data_ptr() for sums in self._sums)

    def _operand(self, layer: int, product: int, width: int) -> Tensor:
        if self._attention and product == PROJECTION:
            return self._attention(layer).reshape(-1, width).to(self._room.dtype)
        if width not in self._operands:
            self._operands[width] = self._room[: self._rows * width].view(self._rows, width)
        return self._operands[width]
