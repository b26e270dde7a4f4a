"""The steps of a stack that have work for the matrix cores. The kernels call back for them, and torch does them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

PROJECTION = 1  # among a layer's products
WeightsOf = Callable[[int, int], Sequence[Tensor]]  # by layer and product, as [outputs, inputs]


class PromptAttention:
    """The kernels leave the keys and values in the cache, and the queries in `queries`. All have padded heads."""

    def __init__(
        self, queries: Tensor, cache: Sequence[Tensor], head_size: int, scales: Sequence[float], mask: Tensor | None
    ) -> None:
        self.queries, self._cache, self._head_size, self._scales = queries, cache, head_size, scales
        tokens, keys = queries.shape[2], cache[0].shape[2]
        self._visible = None
        if mask is not None or keys > tokens:
            self._visible = torch.ones(tokens, keys, dtype=torch.bool, device=queries.device).tril(keys - tokens)
            if mask is not None:
                visible = self._visible & mask.bool()[:, None, None]
                self._visible = visible | ~visible.any(-1, keepdim=True)  # padding that saw nothing would be NaN

    def __call__(self, layer: int) -> Tensor:
        """As [batch, tokens, heads, head size]."""
        keys, values = self._cache[2 * layer : 2 * layer + 2]
        if (group := self.queries.shape[1] // keys.shape[1]) > 1:
            keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
        attended = F.scaled_dot_product_attention(
            self.queries, keys, values, self._visible, is_causal=self._visible is None, scale=self._scales[layer]
        ).transpose(1, 2)
        return attended if attended.shape[3] == self._head_size else attended[..., : self._head_size]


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
