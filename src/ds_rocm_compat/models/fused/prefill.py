"""Attention over a prompt, which torch computes on the matrix cores."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...system.stack import minor_of

# The fused attention of these releases gives every sequence the first one's mask.
HAS_ONE_MASK_FOR_A_BATCH = bool(torch.version.hip) and minor_of(torch.__version__) in ((2, 5), (2, 6))
QUERIES_AT_ONCE = 1024  # where scores or a mask are held for each, so that memory grows with the keys alone


class PrefillAttention:
    """The kernels leave the keys and values in the cache, and the queries in `queries`. All have padded heads.

    `scoring` has each layer's scale and soft cap.
    """

    def __init__(
        self,
        queries: Tensor,
        cache: Sequence[Tensor],
        head_size: int,
        scoring: Sequence[tuple[float, float]],
        mask: Tensor | None,
    ) -> None:
        self.queries, self._cache, self._head_size, self._scoring = queries, cache, head_size, scoring
        tokens = queries.shape[2]
        self._mask, self._past = None if mask is None else mask.bool()[:, None, None], cache[0].shape[2] - tokens
        self._is_plain = mask is None and not self._past and not any(soft_cap for _, soft_cap in scoring)
        self._is_whole = tokens <= QUERIES_AT_ONCE or (self._is_plain and _has_fused_attention(queries))
        self._whole_mask = self._visible(0, tokens) if self._is_whole and not self._is_plain else None

    def __call__(self, layer: int) -> Tensor:
        """As [batch, tokens, heads, head size]."""
        keys, values = self._cache[2 * layer : 2 * layer + 2]
        if (group := self.queries.shape[1] // keys.shape[1]) > 1:
            keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
        scoring = self._scoring[layer]
        if self._is_whole:
            attended = _attend(self.queries, keys, values, self._whole_mask, *scoring)
        else:
            attended = self._in_parts(keys, values, scoring)
        return (attended if attended.shape[3] == self._head_size else attended[..., : self._head_size]).transpose(1, 2)

    def _in_parts(self, keys: Tensor, values: Tensor, scoring: tuple[float, float]) -> Tensor:
        """The longest first, so that the allocator can give the others its memory."""
        attended, tokens = torch.empty_like(self.queries), self.queries.shape[2]
        for first in reversed(range(0, tokens, QUERIES_AT_ONCE)):
            end = min(first + QUERIES_AT_ONCE, tokens)
            seen = slice(self._past + end)
            attended[:, :, first:end] = _attend(
                self.queries[:, :, first:end], keys[:, :, seen], values[:, :, seen], self._visible(first, end), *scoring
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


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float, soft_cap: float
) -> Tensor:
    """With no mask, it is causal. A soft cap, which torch's attention lacks, comes with a mask."""
    if soft_cap:
        scores = (queries @ keys.mT).float().mul_(scale / soft_cap).tanh_().mul_(soft_cap)
        return scores.masked_fill_(torch.logical_not(mask), -torch.inf).softmax(-1).to(values.dtype) @ values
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
