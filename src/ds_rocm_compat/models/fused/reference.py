"""A decoder's steps in plain torch, in their input's dtype. `verify` and the self-check hold the kernels to these."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .spec import Activation, AddNorm, Angles, Attention, Frequencies, Layer, Linear, Matrix, Norm, Rope

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.RELU: F.relu,
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: functools.partial(F.gelu, approximate="tanh"),
    Activation.SILU: F.silu,
}
WEIGHTS_AT_ONCE = 1 << 22  # that are widened, so that a large model needs little spare memory
Rounding = Callable[[Tensor], Tensor]


def branch_result(
    branch: Layer, x: Tensor, attend: Callable[[Attention, Tensor], Tensor], rounded: Rounding = lambda x: x
) -> Tensor:
    """What these steps add to the residual stream. `rounded` is applied to each matmul's operand and result."""
    for step in branch:
        if isinstance(step, Linear):
            x = _linear(step, x, rounded)
        else:
            x = normed(step.norm, x) if isinstance(step, AddNorm) else attend(step, x)
    return x


def normed(norm: Norm | None, x: Tensor) -> Tensor:
    if not norm:
        return x
    x = x - x.mean(-1, keepdim=True) if norm.centred else x
    x = x * (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt() * (norm.gain.to(x.dtype) + norm.gain_offset)
    return x if norm.shift is None else x + norm.shift


def soft_capped(scores: Tensor, cap: float) -> Tensor:
    return (scores / cap).tanh() * cap if cap else scores


def _linear(linear: Linear, x: Tensor, rounded: Rounding) -> Tensor:
    operand = rounded(normed(linear.norm, x))
    parts = [_matmul(part, operand, rounded) for part in linear.parts]
    activate = ACTIVATIONS[linear.activation]
    return activate(parts[0]) * parts[1] if linear.gated else activate(torch.cat(parts, -1))


def _matmul(matrix: Matrix, x: Tensor, rounded: Rounding) -> Tensor:
    pieces = matrix.weight.split(max(1, WEIGHTS_AT_ONCE // x.shape[-1]))
    sums = rounded(torch.cat([x @ piece.to(x.dtype).t() for piece in pieces], -1))
    return sums if matrix.bias is None else sums + matrix.bias


def angles_of(rope: Rope) -> Angles:
    """In fp64, of angles that are rounded to fp32, as every model's are."""
    if isinstance(rope, Frequencies):
        angles = (rope.positions[..., None].float() * rope.frequencies.float().repeat(2)).double()
        return Angles(rope.scale * angles.cos(), rope.scale * angles.sin())
    return Angles(rope.cos.double(), rope.sin.double())


def heads_of(step: Attention, qkv: Tensor, angles: Angles | None) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and values of [sequences, tokens, width], as [sequences, heads, tokens, head size]."""
    heads = qkv.unflatten(-1, (-1, step.head_size)).transpose(1, 2)
    queries, keys, values = heads.split([step.heads, step.kv_heads, step.kv_heads], 1)
    return _rotated(normed(step.query_norm, queries), angles), _rotated(normed(step.key_norm, keys), angles), values


def _rotated(heads: Tensor, angles: Angles | None) -> Tensor:
    if not angles:
        return heads
    size = angles.cos.shape[-1]
    first, second = heads[..., :size].chunk(2, -1)
    rotated = heads[..., :size] * angles.cos[:, None] + torch.cat([-second, first], -1) * angles.sin[:, None]
    return torch.cat([rotated, heads[..., size:]], -1)


def attended(step: Attention, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """The queries belong to the last of the keys. The result is [sequences, tokens, width]."""
    (sequences, _, tokens, _), length = queries.shape, keys.shape[2]
    grouped = queries.reshape(sequences, step.kv_heads, -1, step.head_size)
    scores = (grouped @ keys.mT * step.scale).view(sequences, step.heads, tokens, length)
    scores = soft_capped(scores, step.soft_cap)
    visible = torch.ones(tokens, length, dtype=torch.bool, device=keys.device).tril(length - tokens)
    if step.window:
        visible = visible.triu(length - tokens - step.window + 1)
    if mask is not None:
        visible = visible & mask[:, None, None].bool()
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1).view(sequences, step.kv_heads, -1, length)
    return (weights @ values).view(queries.shape).transpose(1, 2).flatten(2)
