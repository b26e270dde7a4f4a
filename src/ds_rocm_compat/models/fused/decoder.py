"""Runs a decoder's steps on the kernels. Every address of a call's own tensors is checked here."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Container, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..precision import DTYPES
from ..unsupported import require
from .abi import abi_of, launch_on, stream_of
from .integer_weights import IntegerWeights
from .packing import Packer
from .prefill import PrefillAttention
from .spec import Angles, Attention, CacheGroup, Layer, Linear, Norm, Rope

GEMV_ROWS = 4  # the sequences that one read of the weights serves
# Up to this many reads of a weight in a layer, our GEMV takes less time than the host needs to start torch's matmuls.
MOST_READS = 64_000_000
LARGEST_INTEGER_BATCH = 16  # up to which our GEMV takes less time than dequantizing for torch's matmul
# In a prompt's widest tensor. We hold more for each token than the model does, which would show in a longer prompt.
MOST_PROMPT_ELEMENTS = 1 << 27
MOST_STEP_TOKENS = 16  # that attend one by one after a cache, as when a model checks an assistant's tokens


class Context(NamedTuple):
    """Several new tokens must fit the layers' windows, together with the past ones."""

    cache: Sequence[CacheGroup]  # the slots from each group's `end` on are written
    past_tokens: int
    ropes: Sequence[Rope] = ()
    mask: Tensor | None = None  # [batch, past and new tokens]


class Inputs(NamedTuple):
    hidden: Tensor  # [batch, tokens, width]
    context: Context
    autocast: torch.dtype | None = None
    sum_over_ranks: Callable[[Tensor], None] = lambda own: None  # in place. By default, a shard is taken for the whole


class Trace(NamedTuple):
    """Some rows of the residual stream, counted over all sequences' new tokens, after each branch."""

    rows: Sequence[int]
    states: Tensor  # [branches, rows, width], in fp32


class Decoder:
    """It holds addresses and no tensors. The caller makes a new one when a weight moves."""

    def __init__(self, kernels: ModuleType, layers: Sequence[Layer], final_norm: Norm | None = None) -> None:
        linears = [step for layer in layers for step in layer if isinstance(step, Linear)]
        attentions = [step for layer in layers for step in layer if isinstance(step, Attention)]
        matrices = [part.weight for linear in linears for part in linear.parts]
        # Integer weights leave the dtype to the norms.
        lead = next(
            iter(
                [
                    *(each for each in matrices if isinstance(each, Tensor)),
                    *(step.norm.gain for step in linears if step.norm),
                ]
            )
        )
        require(lead.is_cuda, f"its weights are on the device {lead.device}; call `.cuda()`")
        require(lead.dtype in DTYPES, f"its weights are {lead.dtype}; use float16, bfloat16 or float32")
        self.kernels, self.abi = kernels, abi_of(kernels)
        self.device, self.dtype, self.width = lead.device, lead.dtype, linears[0].inputs
        self._has_final_norm = bool(final_norm and final_norm.gain.dtype == self.dtype)
        self.packer = Packer(self.abi, self.device, self.dtype, self.width)
        self._steps = self.packer.pack(layers, final_norm if self._has_final_norm else None)
        require(len({(step.heads, step.head_size) for step in attentions}) == 1, "its layers differ in their heads")
        self.cache_shapes = [(step.kv_heads, step.head_size) for step in attentions]
        alignment, size = self.abi.constants["kHeadAlignment"], attentions[0].head_size
        self.padded_head_size: int = size + -size % alignment
        self._scoring = [(step.scale, step.soft_cap) for step in attentions]
        self._step_count = sum(map(len, layers))
        self.is_split = any(linear.is_summed_over_ranks for linear in linears)
        self._head_count = attentions[0].heads
        self._variants: dict[tuple[int, int, int], int] = {}
        self._widest_input = max(linear.inputs for linear in linears)
        self.most_prompt_rows = MOST_PROMPT_ELEMENTS // max(linear.outputs for linear in linears)
        weights = sum(math.prod(matrix.shape) for matrix in matrices)
        self.weight_bytes = sum(matrix.nbytes for matrix in matrices)
        self.formats = frozenset(matrix.format for matrix in matrices if isinstance(matrix, IntegerWeights))
        fewest = LARGEST_INTEGER_BATCH if self.formats else GEMV_ROWS
        self.largest_gemv_batch = max(fewest, GEMV_ROWS * (MOST_READS * len(layers) // weights))
        self.most_step_tokens = MOST_STEP_TOKENS

    def norms_the_result(self, autocast: torch.dtype | None) -> bool:
        """Under autocast, the dtype of a norm's result is torch's to choose."""
        return self._has_final_norm and not autocast

    def is_prefill(self, tokens: int, past_tokens: int) -> bool:
        return tokens > (self.most_step_tokens if past_tokens else 1)

    def uses_blas(self, batch: int, tokens: int, past_tokens: int) -> bool:
        return self.is_prefill(tokens, past_tokens) or batch * tokens > self.largest_gemv_batch

    def variants(self, batch: int, tokens: int, past_tokens: int) -> int:
        """Calls with the same number run the same kernels."""
        if self.is_prefill(tokens, past_tokens):
            return 0
        # A sequence keeps its kernels for many tokens, and asking would delay each token's first launch.
        key = batch, tokens, -(-(past_tokens + tokens - 1) // self.abi.constants["kKeysOfOneVariant"])
        if key not in self._variants:
            self._variants[key] = self.kernels.variants(self._bare_call(batch, tokens, past_tokens))
        return self._variants[key]

    def tokens_of_same_variants(self, batch: int, past_tokens: int, most: int) -> int:
        """How many single tokens in a row run the same kernels."""
        first, step = self.variants(batch, 1, past_tokens), self.abi.constants["kKeysOfOneVariant"]
        changes = range(-past_tokens % step + 1, most, step)
        return next((count for count in changes if self.variants(batch, 1, past_tokens + count) != first), most)

    def run(self, inputs: Inputs, every_layer: bool = False, trace: Trace | None = None) -> list[Tensor]:
        """The hidden state after the last layer, or after every one. The last is normed if `norms_the_result`."""
        abi, (batch, tokens), layers = self.abi, inputs.hidden.shape[:2], len(self.cache_shapes)
        hidden = self._argument(inputs.hidden, (batch, tokens, self.width))
        dtype = torch.promote_types(hidden.dtype, inputs.autocast) if inputs.autocast else hidden.dtype
        # Each has its own memory, so that an app can keep one and drop the others.
        outputs = [torch.empty_like(hidden, dtype=dtype) for _ in range(layers if every_layer else 1)]
        addresses = (ctypes.c_void_p * layers)()
        addresses[-len(outputs) :] = [output.data_ptr() for output in outputs]
        held: list[object] = []

        call = self.make_call(batch, tokens, inputs.context, held)
        call.step_count += self.norms_the_result(inputs.autocast)
        call.input, call.outputs, call.output_type = (
            self.array_of(hidden),
            ctypes.addressof(addresses),
            abi.types[dtype],
        )
        if trace:
            rows = (ctypes.c_int * len(trace.rows))(*trace.rows)
            call.trace = abi.Trace(rows=ctypes.addressof(rows), count=len(rows), out=trace.states.data_ptr())
        self.give_memory(call, inputs.autocast or self.dtype, held)
        attend = self._prefill(call, inputs.context, inputs.autocast or self.dtype) if call.is_prefill else None
        all_reduce = None
        if self.is_split:
            exchange = torch.empty_like(hidden, dtype=inputs.autocast or self.dtype)
            call.exchange, all_reduce = self.array_of(exchange), functools.partial(inputs.sum_over_ranks, exchange)
        launch_on(self.device, self.kernels.step, call, attend, all_reduce)
        return outputs

    def make_call(self, batch: int, tokens: int, context: Context, held: list[object]) -> Any:
        """With no input, output or memory yet. It points into what it adds to `held`."""
        call = self._bare_call(batch, tokens, context.past_tokens)
        groups = (self.abi.CacheGroup * len(context.cache))(*map(self._group, context.cache))
        held.append(groups)
        call.cache, call.device, call.stream = ctypes.addressof(groups), self.device.index, stream_of(self.device)
        for index, rope in enumerate(context.ropes):
            call.ropes[index] = self._rope(rope, batch, tokens, held)
        if context.mask is not None:
            call.mask = self._mask(context.mask, (batch, context.past_tokens + tokens), held)
        return call

    def give_memory(self, call: Any, matmul_dtype: torch.dtype, held: list[object]) -> None:
        scratch = torch.empty(self.kernels.scratch_floats(call), dtype=torch.float32, device=self.device)
        held.append(scratch)
        call.scratch = scratch.data_ptr()
        if call.uses_blas:
            operand = torch.empty(call.batch * call.tokens * self._widest_input, dtype=matmul_dtype, device=self.device)
            held.append(operand)
            call.operand = self.array_of(operand)

    def array_of(self, tensor: Tensor) -> Any:
        return self.abi.Array(data=tensor.data_ptr(), type=self.abi.types[tensor.dtype])

    def _bare_call(self, batch: int, tokens: int, past_tokens: int) -> Any:
        return self.abi.Call(
            steps=ctypes.addressof(self._steps),
            step_count=self._step_count,
            width=self.width,
            batch=batch,
            tokens=tokens,
            past_tokens=past_tokens,
            uses_blas=self.uses_blas(batch, tokens, past_tokens),
            is_prefill=self.is_prefill(tokens, past_tokens),
        )

    def _group(self, group: CacheGroup) -> Any:
        buffer, begin, end = group
        tensors, _, _, slots, _ = buffer.shape
        return self.abi.CacheGroup(
            data=buffer.data_ptr(),
            type=self.abi.types[buffer.dtype],
            layers=tensors // 2,
            capacity=slots,
            begin=begin,
            end=end,
        )

    def _rope(self, rope: Rope, batch: int, tokens: int, held: list[object]) -> Any:
        abi, sequences = self.abi, rope[-1].shape[0]
        size = rope.cos.shape[-1] if isinstance(rope, Angles) else 2 * rope.frequencies.shape[0]
        fits = sequences in (1, batch) and size % 2 == 0 and size <= self.cache_shapes[0][1]
        require(fits, "its rotary embedding has an unexpected shape")
        has_each_row = sequences * tokens > 1  # else one serves all
        copies = batch // sequences if has_each_row else 1
        if isinstance(rope, Angles):
            require(rope.cos.dtype in DTYPES, f"its rotary embedding is {rope.cos.dtype}")
            cos, sin = (self._repeated(part, (sequences, tokens, size), rope.cos.dtype, copies) for part in rope)
            held += cos, sin
            angles = abi.Rotary(
                cos=cos.data_ptr(),
                sin=sin.data_ptr(),
                type=abi.types[cos.dtype],
                size=size,
                batch_stride=size * has_each_row,
            )
            return abi.Rope(angles=angles)
        values = self._argument(rope.frequencies, (size // 2,))
        positions = self._repeated(rope.positions, (sequences, tokens), torch.int64, copies)
        held += values, positions
        frequencies = abi.Frequencies(
            frequencies=self.array_of(values),
            size=size,
            scale=rope.scale,
            positions=positions.data_ptr(),
            position_stride=has_each_row,
        )
        return abi.Rope(frequencies=frequencies)

    def _mask(self, mask: Tensor, shape: tuple[int, int], held: list[object]) -> Any:
        require(mask.shape == shape, "attention_mask does not cover just the cached tokens and the new ones")
        require(mask.device == self.device, "attention_mask is on another device than the model")
        if mask.dtype not in (torch.int64, torch.bool) or mask.stride(1) != 1:
            held.append(mask := mask.bool().contiguous())
        return self.abi.Mask(data=mask.data_ptr(), element_size=mask.element_size(), batch_stride=mask.stride(0))

    def _prefill(self, call: Any, context: Context, matmul_dtype: torch.dtype) -> Callable[[int], Tensor]:
        """Attends in one layer, and gives the result as the next matmul's operand."""
        cached = [
            tensor
            for buffer, begin, end in context.cache
            for tensor in buffer[..., begin : end + call.tokens, :].unbind()
        ]
        queries = (
            cached[0].new_empty((call.batch, call.tokens, self._head_count, self.padded_head_size)).transpose(1, 2)
        )
        attention = PrefillAttention(queries, cached, self.cache_shapes[0][1], self._scoring, context.mask)
        call.queries = queries.data_ptr()
        return lambda layer: attention(layer).to(matmul_dtype).contiguous()

    def _repeated(self, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, copies: int) -> Tensor:
        tensor = self._argument(tensor, shape, (dtype,))
        return torch.cat([tensor] * copies) if copies > 1 else tensor

    def _argument(self, tensor: Tensor, shape: tuple[int, ...], dtypes: Container[torch.dtype] = DTYPES) -> Tensor:
        fits = type(tensor) is Tensor and tensor.shape == shape and tensor.device == self.device
        require(
            fits and tensor.dtype in dtypes, "the embeddings or positions have an unexpected shape, dtype or device"
        )
        return tensor.contiguous()
