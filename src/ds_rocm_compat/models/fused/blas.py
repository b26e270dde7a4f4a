"""The matmuls of a prompt or of a large batch. The kernels call back for each, and torch computes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .prefill import PrefillAttention

WeightsOf = Callable[[int, int], Sequence[Tensor]]  # by a layer and a step's place in it, as [outputs, inputs]


class Matmuls:
    """The kernels leave each operand in `room`, but for the one that a prompt's attention gives."""

    def __init__(
        self,
        abi: SimpleNamespace,
        room: Tensor,
        rows: int,
        places: Sequence[tuple[int, int, bool]],
        weights_of: WeightsOf,
        attention: PrefillAttention | None,
    ) -> None:
        self._room, self._rows, self._places, self._weights_of, self._attention = (
            room,
            rows,
            places,
            weights_of,
            attention,
        )
        self._operands: dict[int, Tensor] = {}
        self._sums: list[Tensor] = []  # kept until the kernel that reads them has been launched
        self._answer = abi.Sums(type=abi.types[room.dtype])

    def __call__(self, step: int) -> Any:
        self._sums.clear()
        layer, place, follows_attention = self._places[step]
        weights = self._weights_of(layer, place)
        width = weights[0].shape[1]
        if follows_attention and self._attention:
            operand = self._attention(layer).reshape(-1, width).to(self._room.dtype)
        else:
            operand = self._operand(width)
        self._sums = [F.linear(operand, weight) for weight in weights]
        self._answer.parts[: len(weights)] = [sums.data_ptr() for sums in self._sums]
        return self._answer

    def _operand(self, width: int) -> Tensor:
        if width not in self._operands:
            self._operands[width] = self._room[: self._rows * width].view(self._rows, width)
        return self._operands[width]
