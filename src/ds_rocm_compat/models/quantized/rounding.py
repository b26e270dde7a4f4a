"""Rounds a matrix to integers, with a scale for each group of a row and no zero points."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..fused.integer_weights import IntegerWeights, pack

# The codes that a group's largest weight is tried at. There is one more below 0, and a scale may be negative.
LARGEST_CODES = {4: (-8, -7.5, -8.5, -7, -9, 7, 7.4, -7.75, -8.25), 8: (-128,)}
GROUP_SIZES = {4: 32, 8: 128}  # or the largest part of that which divides a row
WEIGHTS_AT_ONCE = 1 << 23
LEAST_IMPORTANCE = 0.01  # of the mean, since an input that the probe leaves silent may not always be


def round_weights(weight: Tensor, bits: int, scale_dtype: torch.dtype, mean_squares: Tensor) -> IntegerWeights:
    """Of [outputs, inputs]. An error counts by the mean square of its input. The result is on their device."""
    size = math.gcd(GROUP_SIZES[bits], weight.shape[1])
    importance = ((mean_squares / mean_squares.mean()).nan_to_num(1, 1) + LEAST_IMPORTANCE).view(-1, size)
    codes, scales = [], []
    for piece in weight.split(max(1, WEIGHTS_AT_ONCE // weight.shape[1])):
        groups = piece.to(importance.device).float().unflatten(1, (-1, size))
        scale = _best_scales(groups, bits, importance).to(scale_dtype)
        codes.append(pack((_codes(groups, scale, bits) + (1 << bits - 1)).to(torch.uint8).flatten(1), bits))
        scales.append(scale[..., 0])
    return IntegerWeights(torch.cat(codes), torch.cat(scales), None, bits)


def _codes(groups: Tensor, scales: Tensor, bits: int) -> Tensor:
    return (groups / scales).nan_to_num_(0, 0, 0).round_().clamp_(-(1 << bits - 1), (1 << bits - 1) - 1)


def _best_scales(groups: Tensor, bits: int, importance: Tensor) -> Tensor:
    """Each try's scale is fitted to its codes by least squares, and the one that explains most wins."""
    largest, weighted = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)), groups * importance
    best, most_explained = largest / LARGEST_CODES[bits][0], torch.zeros_like(largest)
    for code in LARGEST_CODES[bits]:
        codes = _codes(groups, largest / code, bits)
        product = (codes * weighted).sum(-1, keepdim=True)
        scales = product / (codes.square_() * importance).sum(-1, keepdim=True)
        is_better = scales * product > most_explained
        best, most_explained = scales.where(is_better, best), (scales * product).where(is_better, most_explained)
    return best
