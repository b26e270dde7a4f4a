"""A decoder as plain data. A layer is a list of steps, and each takes the result of the one before it.

A step that adds to the residual stream ends a branch: the next step takes the stream.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Union

from torch import Tensor

from .integer_weights import IntegerWeights


class Activation(enum.Enum):
    """By its name in C++."""

    NONE = "None"
    RELU = "Relu"
    GELU = "Gelu"
    GELU_TANH = "GeluTanh"
    SILU = "Silu"


@dataclass(frozen=True)
class Norm:
    gain: Tensor
    shift: Tensor | None
    epsilon: float
    centred: bool  # else an RMS norm
    gain_offset: float = 0


@dataclass(frozen=True)
class Matrix:
    weight: Tensor | IntegerWeights  # [outputs, inputs], laid out either way
    bias: Tensor | None


@dataclass(frozen=True)
class Linear:
    """The parts' outputs stand side by side, unless `gated`: then the first, activated, multiplies the second."""

    parts: Sequence[Matrix]
    norm: Norm | None = None
    activation: Activation = Activation.NONE
    gated: bool = False
    adds_to_residual: bool = False
    is_summed_over_ranks: bool = False  # before the bias

    @property
    def inputs(self) -> int:
        return int(self.parts[0].weight.shape[1])

    @property
    def outputs(self) -> int:
        return sum(len(part.weight) for part in self.parts[: 1 if self.gated else None])


@dataclass(frozen=True)
class Attention:
    """Takes a token's queries, keys and values, and appends the last two to the cache."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0  # keys that a token sees, its own among them; 0 for all
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    rope: int = 0  # which of the call's, if it has any
    soft_cap: float = 0  # of the scores; 0 for none
    adds_to_residual: ClassVar[bool] = False


@dataclass(frozen=True)
class AddNorm:
    """Norms a branch's result, and adds it to the residual stream."""

    norm: Norm
    adds_to_residual: ClassVar[bool] = True


Step = Union[Linear, Attention, AddNorm]
Layer = Sequence[Step]


@dataclass(frozen=True)
class Ends:
    """What takes a token to the first layer, and the last layer's result to the logits."""

    table: Tensor  # [vocabulary, width]
    scale: float
    position_table: Tensor | None
    head: Linear  # with the final norm
    soft_cap: float = 0  # of the logits; 0 for none


class Angles(NamedTuple):
    """A RoPE for each sequence, or one for all: [sequences, tokens, rotated part of a head]."""

    cos: Tensor
    sin: Tensor


class Frequencies(NamedTuple):
    """A RoPE whose angles the kernels work out."""

    frequencies: Tensor  # one for each rotated pair
    scale: float
    positions: Tensor  # [sequences, tokens]


Rope = Union[Angles, Frequencies]


class CacheGroup(NamedTuple):
    """The keys and values of some layers. The past tokens are in the slots from `begin` up to `end`."""

    buffer: Tensor  # [keys, values, keys, values..., batch, heads, slots, head size padded with zeros]
    begin: int
    end: int


def branches_of(layer: Layer) -> Iterator[Layer]:
    first = 0
    for end, step in enumerate(layer, 1):
        if step.adds_to_residual:
            yield layer[first:end]
            first = end
