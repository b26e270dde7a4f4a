"""A stack of decoder layers as the kernels see it. Every address that they get is checked here."""

from __future__ import annotations

import enum
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from .torch_steps import Products, PromptAttention, WeightsOf

TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # as in csrc/kernels/kernels.h, like the next four
LARGEST_HEAD = 256
HEAD_ALIGNMENT = 8
TEXTS_AT_ONCE = 4
Activation = enum.IntEnum("Activation", "NONE RELU GELU GELU_TANH SILU", start=0)
# Our products read the weights once for every four texts. Up to this many reads in a layer, that takes
# less time than the host needs to start torch's.
MOST_READS = 64_000_000
# In a prompt's widest tensor. We hold more for each token than the model does, which would show in a longer prompt.
MOST_PROMPT_ELEMENTS = 1 << 27
LARGEST_SIDE = 1 << 17  # keeps a launch's grid within bounds


class Unsupported(Exception):
    """Says what the kernels cannot compute."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


def launch_on(device: torch.device, function: Callable[..., None], *arguments: object) -> None:
    """Calls a function of the op, whose last argument is the device's current stream."""
    with torch.cuda.device(device.index):
        function(*arguments, torch._C._cuda_getCurrentRawStream(device.index))


@dataclass(frozen=True)
class Norm:
    gain: Tensor
    shift: Tensor | None
    epsilon: float
    centred: bool  # else an RMS norm


@dataclass(frozen=True)
class Matrix:
    weight: Tensor  # [outputs, inputs], laid out either way
    bias: Tensor | None


@dataclass(frozen=True)
class Linear:
    """The parts' outputs stand side by side, unless `gated`: then the first, activated, multiplies the second."""

    parts: Sequence[Matrix]
    norm: Norm | None = None
    activation: Activation = Activation.NONE
    gated: bool = False

    @property
    def inputs(self) -> int:
        return int(self.parts[0].weight.shape[1])

    @property
    def outputs(self) -> int:
        return sum(len(part.weight) for part in self.parts[: 1 if self.gated else None])


@dataclass(frozen=True)
class Layer:
    qkv: Linear
    projection: Linear
    up: Linear
    down: Linear
    head_size: int
    scale: float
    window: int = 0  # keys that a token sees, its own among them; 0 for all
    query_norm: Norm | None = None
    key_norm: Norm | None = None

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.qkv, self.projection, self.up, self.down

    @property
    def key_heads(self) -> int:
        return (self.qkv.outputs - self.projection.inputs) // (2 * self.head_size)


class CacheGroup(NamedTuple):
    """The keys and values of some layers. The past tokens are in the slots from `begin` up to `end`."""

    buffer: Tensor  # [keys, values, keys, values..., batch, heads, slots, head size padded with zeros]
    begin: int
    end: int


class Angles(NamedTuple):
    """A rotary embedding for each text, or one for all: [texts, tokens, head size]."""

    cos: Tensor
    sin: Tensor


class Frequencies(NamedTuple):
    """A rotary embedding whose angles the kernels work out."""

    frequencies: Tensor  # [head size / 2]
    scale: float
    positions: Tensor  # [texts, tokens]


class Stack:
    """It holds addresses and no tensors. The caller makes a new one when a weight moves."""

    def __init__(self, kernels: ModuleType, layers: Sequence[Layer], final_norm: Norm | None = None) -> None:
        lead = layers[0].qkv.parts[0].weight
        require(lead.is_cuda and lead.dtype in TYPES, f"its weights are {lead.dtype} on {lead.device}")
        self.kernels, self.device, self.dtype, self.width = kernels, lead.device, lead.dtype, layers[0].qkv.inputs
        self._has_final_norm = bool(final_norm and final_norm.gain.dtype == self.dtype)
        last = self._norm(final_norm if self._has_final_norm else None, self.width)
        self._native = kernels.make_stack([self._layer(layer) for layer in layers], last)
        self.cache_shapes = [(layer.key_heads, layer.head_size) for layer in layers]
        require(
            len({(layer.head_size, layer.projection.inputs) for layer in layers}) == 1, "its layers differ in heads"
        )
        linears = [linear for layer in layers for linear in layer.linears]
        self._widest_input = max(linear.inputs for linear in linears)
        self._query_heads = layers[0].projection.inputs // layers[0].head_size
        self._scales = [layer.scale for layer in layers]
        self.most_prompt_rows = MOST_PROMPT_ELEMENTS // max(linear.outputs for linear in linears)
        weights = sum(part.weight.numel() for linear in linears for part in linear.parts)
        self.weight_bytes = weights * lead.element_size()
        self.largest_own_batch = TEXTS_AT_ONCE * max(1, MOST_READS * len(layers) // weights)

    def _address(self, tensor: Tensor | None, *shape: int) -> int:
        if tensor is None:
            return 0
        require((tensor.device, tensor.dtype) == (self.device, self.dtype), "its weights differ in device or dtype")
        require(tensor.layout == torch.strided and tensor.untyped_storage().nbytes(), "a weight has no plain data")
        require(tensor.shape == shape and tensor.is_contiguous(), "a weight has an unexpected shape or layout")
        return int(tensor.data_ptr())

    def _norm(self, norm: Norm | None, width: int) -> tuple[int, int, float, bool]:
        if not norm:
            return 0, 0, 0, False
        return self._address(norm.gain, width), self._address(norm.shift, width), norm.epsilon, norm.centred

    def _linear(self, linear: Linear) -> tuple[object, ...]:
        inputs_first = len(linear.parts) == 1 and not linear.parts[0].weight.is_contiguous()
        parts = [(0, 0, 0)] * 3
        for index, part in enumerate(linear.parts):
            outputs = linear.outputs if linear.gated else len(part.weight)
            weight, shape = part.weight, (outputs, linear.inputs)
            address = self._address(weight.t(), *shape[::-1]) if inputs_first else self._address(weight, *shape)
            parts[index] = address, self._address(part.bias, outputs), outputs
        require(0 < linear.outputs <= LARGEST_SIDE, f"a product has {linear.outputs} outputs")
        norm = self._norm(linear.norm, linear.inputs)
        return TYPES[self.dtype], norm, parts, linear.inputs, inputs_first, linear.activation, linear.gated

    def _layer(self, layer: Layer) -> tuple[object, ...]:
        size, keys = layer.head_size, layer.key_heads
        require(size <= LARGEST_HEAD, f"its heads are larger than {LARGEST_HEAD}")
        queries = layer.projection.inputs // size
        require(
            keys > 0
            and queries % keys == 0
            and (layer.qkv.outputs, layer.projection.inputs) == ((queries + 2 * keys) * size, queries * size)
            and {layer.qkv.inputs, layer.projection.outputs, layer.up.inputs, layer.down.outputs} == {self.width}
            and layer.down.inputs == layer.up.outputs,
            "the shapes of its weights do not fit together",
        )
        require(not layer.projection.norm and not layer.down.norm, "it has a norm inside a block")
        head_norms = [self._norm(norm, size) for norm in (layer.query_norm, layer.key_norm)]
        require(not any(centred for *_, centred in head_norms), "it has a layer norm over each head")
        linears = [self._linear(linear) for linear in layer.linears]
        return linears, queries, keys, size, layer.scale, TYPES[self.dtype], *head_norms, layer.window

    def norms_the_result(self, autocast: torch.dtype | None) -> bool:
        """Under autocast, the dtype of a norm's result is torch's to choose."""
        return self._has_final_norm and not autocast

    def step(
        self,
        hidden: Tensor,
        cache: Sequence[CacheGroup],
        past_tokens: int,
        weights_of: WeightsOf,
        rotary: Angles | Frequencies | None = None,
        mask: Tensor | None = None,
        every_layer: bool = False,
        autocast: torch.dtype | None = None,
    ) -> Tensor:
        """Takes `hidden` [batch, tokens, width] through the layers, and writes each cache group's slots from `end` on.

        The result is stacked: the hidden state after the last layer, or after every one. The last is normed if
        `norms_the_result`. Several tokens must fit the layers' windows, together with the past ones.
        """
        (batch, tokens), device = hidden.shape[:2], self.device
        hidden, rows = self._argument(hidden, (batch, tokens, self.width)), batch * tokens
        dtype = torch.promote_types(hidden.dtype, autocast or hidden.dtype)
        output = torch.empty((len(self.cache_shapes) if every_layer else 1, *hidden.shape), dtype=dtype, device=device)
        floats = self.kernels.scratch_floats(self._native, batch, tokens)
        scratch = torch.empty(floats, dtype=torch.float32, device=device)
        angles, frequencies, hiding = (0, 0, 0, 0), (0, 0, 0.0, 0, 0), (0, 0, 0)
        blas, operand, queries = None, (0, 0), 0
        if rotary:
            texts, size = rotary[-1].shape[0], self.cache_shapes[0][1]
            require(texts in (1, batch) and size % 2 == 0, "the rotary embedding has an unexpected shape")
            has_each_row = texts * tokens > 1  # else one serves all
            copies = batch // texts if has_each_row else 1
            if isinstance(rotary, Angles):
                require(rotary.cos.dtype in TYPES, "the rotary embedding is of another type")
                cos, sin = (self._repeated(part, (texts, tokens, size), rotary.cos.dtype, copies) for part in rotary)
                angles = cos.data_ptr(), sin.data_ptr(), TYPES[cos.dtype], size * has_each_row
            else:
                given = self._argument(rotary.frequencies, (size // 2,))
                positions = self._repeated(rotary.positions, (texts, tokens), torch.int64, copies)
                frequencies = given.data_ptr(), TYPES[given.dtype], rotary.scale, positions.data_ptr(), has_each_row
        if mask is not None:
            fits = mask.shape == (batch, past_tokens + tokens) and mask.device == device
            require(fits, "the mask does not fit the cache")
            if mask.dtype not in (torch.int64, torch.bool) or mask.stride(1) != 1:
                mask = mask.bool().contiguous()
            hiding = mask.data_ptr(), mask.element_size(), mask.stride(0)
        if tokens > 1 or batch > self.largest_own_batch:
            room = torch.empty(rows * self._widest_input, dtype=autocast or self.dtype, device=device)
            attention = self._prompt_attention(cache, batch, tokens, mask) if tokens > 1 else None
            blas, operand = Products(room, rows, weights_of, attention), (room.data_ptr(), TYPES[room.dtype])
            queries = attention.queries.data_ptr() if attention else 0
        groups = [
            (buffer.data_ptr(), TYPES[buffer.dtype], buffer.shape[0] // 2, buffer.shape[3], begin, end)
            for buffer, begin, end in cache
        ]
        ends = (
            (hidden.data_ptr(), TYPES[hidden.dtype]),
            (output.data_ptr(), TYPES[dtype]),
            every_layer,
            self.norms_the_result(autocast),
        )
        arrays = scratch.data_ptr(), angles, frequencies, hiding, groups, blas, operand, queries
        launch_on(device, self.kernels.step, self._native, batch, tokens, past_tokens, *ends, *arrays)
        return output

    def _prompt_attention(
        self, cache: Sequence[CacheGroup], batch: int, tokens: int, mask: Tensor | None
    ) -> PromptAttention:
        held = [tensor for buffer, begin, end in cache for tensor in buffer[..., begin : end + tokens, :].unbind()]
        queries = held[0].new_empty((batch, tokens, self._query_heads, held[0].shape[3])).transpose(1, 2)
        return PromptAttention(queries, held, self.cache_shapes[0][1], self._scales, mask)

    def _repeated(self, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, copies: int) -> Tensor:
        tensor = self._argument(tensor, shape, (dtype,))
        return torch.cat([tensor] * copies) if copies > 1 else tensor

    def _argument(self, tensor: Tensor, shape: tuple[int, ...], dtypes: Container[torch.dtype] = TYPES) -> Tensor:
        fits = type(tensor) is Tensor and tensor.shape == shape and tensor.device == self.device
        require(fits and tensor.dtype in dtypes, "an embedding is of another shape, type or device")
        return tensor.contiguous()
