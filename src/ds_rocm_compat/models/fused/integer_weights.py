"""A matrix of 4-bit or 8-bit integers, with a scale for each group of a row."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

RUN = 32  # the kernels need a multiple of this many in a row, and in a group


def unpack(words: Tensor, bits: int) -> Tensor:
    """The codes in each row of int32, the lowest bits first, as uint8."""
    codes = words.contiguous().view(torch.uint8)
    return codes if bits == 8 else torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def pack(codes: Tensor, bits: int) -> Tensor:
    """The other way round. A row is padded to whole words."""
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % (32 // bits)))
    return (codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4).contiguous().view(torch.int32)


@dataclass(frozen=True)
class IntegerWeights:
    """Each weight is its code less the zero point, times the scale. It can be cut and converted as a tensor can."""

    codes: Tensor  # packed, as compressed-tensors stores them: [outputs, words]
    scales: Tensor  # [outputs, groups]
    zero_points: Tensor | None  # the same, in uint8. Without them, each is the middle code
    bits: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * 32 // self.bits

    @property
    def group_size(self) -> int:
        return int(self.shape[1] // self.scales.shape[1])

    @property
    def format(self) -> tuple[int, int, torch.dtype, bool]:
        """Matrices with the same one take the same path through the kernels."""
        return self.bits, self.scales.shape[1], self.scales.dtype, self.zero_points is None

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.codes, self.scales, self.zero_points) if part is not None)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> IntegerWeights:
        zero_points = None if self.zero_points is None else self.zero_points[rows]
        return IntegerWeights(self.codes[rows], self.scales[rows], zero_points, self.bits)

    def split(self, rows: int) -> list[IntegerWeights]:
        return [self[first : first + rows] for first in range(0, len(self), rows)]

    def to(self, dtype: torch.dtype) -> Tensor:
        """Dequantized."""
        exact = torch.promote_types(dtype, torch.float32)
        groups = unpack(self.codes, self.bits).to(exact).unflatten(1, (self.scales.shape[1], -1))
        groups -= 1 << self.bits - 1 if self.zero_points is None else self.zero_points[..., None]
        return groups.mul_(self.scales[..., None]).flatten(1).to(dtype)
