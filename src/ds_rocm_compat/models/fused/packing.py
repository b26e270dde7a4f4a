"""Turns a decoder's steps into the structs that C++ walks. Every address of a weight is checked here."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...builders.loading import OwnBuilder
from ...ops import INTEGERS
from ..precision import DTYPES
from ..unsupported import require
from .integer_weights import RUN, IntegerWeights
from .spec import Activation, AddNorm, Attention, Ends, Layer, Linear, Matrix, Norm, Step

MOST_OUTPUTS = 1 << 19  # keeps a launch's grid within bounds
ALIGNMENT = 16  # bytes, for integer weights and their norms
NOT_CONTIGUOUS = "a weight is not contiguous; replace it with its `.contiguous()`"
MISFIT = "the shapes of its weights do not fit together"


def _has_inputs_first(linear: Linear) -> bool:
    weight = linear.parts[0].weight
    return len(linear.parts) == 1 and not isinstance(weight, IntegerWeights) and not weight.is_contiguous()


class Packer:
    def __init__(self, abi: SimpleNamespace, device: torch.device, dtype: torch.dtype, width: int) -> None:
        self._abi, self._device, self._dtype, self._width = abi, device, dtype, width
        self._type = abi.types[dtype]

    def pack(self, layers: Sequence[Layer], final_norm: Norm | None) -> Any:
        """As an array of steps."""
        steps = []
        for index, layer in enumerate(layers):
            self._require_fit(layer)
            for step in layer:
                steps.append(self._step(step))
                steps[-1].layer, steps[-1].adds_to_residual = index, step.adds_to_residual
            steps[-1].ends_layer = True
        if final_norm:
            steps.append(self._step(AddNorm(final_norm)))
            steps[-1].layer, steps[-1].ends_layer = len(layers) - 1, True
        return (self._abi.Step * len(steps))(*steps)

    def pack_ends(self, ends: Ends) -> tuple[Any, Any]:
        """The embedding, which still lacks its tokens and positions, and the head."""
        require(ends.head.inputs == self._width, MISFIT)
        require(not _has_inputs_first(ends.head), NOT_CONTIGUOUS)
        vocabulary, positions = len(ends.table), 0 if ends.position_table is None else len(ends.position_table)
        embedding = self._abi.Embedding(
            type=self._type,
            table=self._address(ends.table, vocabulary, self._width),
            vocabulary=vocabulary,
            scale=ends.scale,
            position_table=self._address(ends.position_table, positions, self._width),
            most_positions=positions,
        )
        return embedding, self.pack_linear(ends.head)

    def _require_fit(self, layer: Layer) -> None:
        width = self._width
        for step in layer:
            if isinstance(step, Linear):
                require(step.inputs == width, MISFIT)
                width = step.outputs
                is_last = len(step.parts) == 1 and step.activation is Activation.NONE and width == self._width
                require(is_last or not step.is_summed_over_ranks, "it is split over the GPUs in an unusual way")
            elif isinstance(step, Attention):
                require(step.kv_heads > 0 and step.heads % step.kv_heads == 0, MISFIT)
                require((step.heads + 2 * step.kv_heads) * step.head_size == width, MISFIT)
                width = step.heads * step.head_size
            require(not step.adds_to_residual or width == self._width, MISFIT)

    def _step(self, step: Step) -> Any:
        abi = self._abi
        if isinstance(step, Linear):
            return abi.Step(
                kind=abi.constants["StepKind::Linear"],
                linear=self.pack_linear(step),
                is_summed_over_ranks=step.is_summed_over_ranks,
            )
        if isinstance(step, Attention):
            return abi.Step(kind=abi.constants["StepKind::Attention"], attention=self._attention(step))
        norm = abi.Linear(type=self._type, norm=self._norm(step.norm, self._width), inputs=self._width)
        return abi.Step(kind=abi.constants["StepKind::Norm"], linear=norm)

    def pack_linear(self, linear: Linear) -> Any:
        require(0 < linear.outputs <= MOST_OUTPUTS, f"a linear layer has more than {MOST_OUTPUTS} outputs, or none")
        inputs_first = _has_inputs_first(linear)
        require(not (inputs_first and linear.norm and linear.norm.gain_offset), NOT_CONTIGUOUS)
        parts = [
            self._matrix(part, linear.outputs if linear.gated else len(part.weight), linear.inputs, inputs_first)
            for part in linear.parts
        ]
        norm = self._norm(linear.norm, linear.inputs)
        return self._abi.Linear(
            type=self._type,
            norm=norm,
            parts=tuple(parts),
            integers=self._integers(linear, [norm.gain, norm.shift, *(part.weight for part in parts)]),
            inputs=linear.inputs,
            inputs_first=inputs_first,
            activation=self._abi.constants[f"Activation::{linear.activation.value}"],
            gated=linear.gated,
        )

    def _matrix(self, matrix: Matrix, outputs: int, inputs: int, inputs_first: bool) -> Any:
        weight, packed = matrix.weight, self._abi.Matrix(bias=self._address(matrix.bias, outputs), outputs=outputs)
        if not isinstance(weight, IntegerWeights):
            packed.weight = (
                self._address(weight.t(), inputs, outputs) if inputs_first else self._address(weight, outputs, inputs)
            )
            return packed
        groups = weight.scales.shape[-1]
        packed.weight = self._address(weight.codes, outputs, inputs * weight.bits // 32, dtypes=[torch.int32])
        packed.scales = self._address(weight.scales, outputs, groups, dtypes=DTYPES)
        packed.zero_points = self._address(weight.zero_points, outputs, groups, dtypes=[torch.uint8])
        return packed

    def _integers(self, linear: Linear, addresses: Sequence[int | None]) -> Any:
        forms = {
            weight.format if isinstance(weight, IntegerWeights) else None
            for weight in (part.weight for part in linear.parts)
        }
        require(len(forms) == 1, "layers that take the same input are quantized in different ways")
        if not (form := forms.pop()):
            return self._abi.Integers()
        bits, groups, scale_dtype, _ = form
        group_bits = 31 if groups == 1 else (linear.inputs // groups).bit_length() - 1
        has_whole_groups = groups == 1 or (groups << group_bits == linear.inputs and 1 << group_bits >= RUN)
        require(bits in (4, 8) and linear.inputs % RUN == 0 and has_whole_groups, MISFIT)
        require(
            not any((address or 0) % ALIGNMENT for address in addresses),
            "a weight is not aligned; replace it with its `.clone()`",
        )
        kernels = OwnBuilder(INTEGERS).load().kernels()
        return self._abi.Integers(
            kernels=kernels, bits=bits, groups=groups, group_bits=group_bits, scale_type=self._abi.types[scale_dtype]
        )

    def _attention(self, attention: Attention) -> Any:
        largest = self._abi.constants["kLargestHead"]
        require(attention.head_size <= largest, f"its attention heads are larger than {largest}")
        head_norms = attention.query_norm, attention.key_norm
        require(not any(norm and norm.centred for norm in head_norms), "it has a layer norm over each head")
        heads = self._abi.Heads(
            queries=attention.heads,
            keys=attention.kv_heads,
            size=attention.head_size,
            scale=attention.scale,
            norm_type=self._type,
            query_norm=self._norm(attention.query_norm, attention.head_size),
            key_norm=self._norm(attention.key_norm, attention.head_size),
            soft_cap=attention.soft_cap,
        )
        return self._abi.AttentionStep(heads=heads, window=attention.window, rope=attention.rope)

    def _norm(self, norm: Norm | None, width: int) -> Any:
        if not norm:
            return self._abi.Norm()
        return self._abi.Norm(
            gain=self._address(norm.gain, width),
            shift=self._address(norm.shift, width),
            epsilon=norm.epsilon,
            centred=norm.centred,
            gain_offset=norm.gain_offset,
        )

    def _address(self, tensor: Tensor | None, *shape: int, dtypes: Sequence[torch.dtype] = ()) -> int:
        if tensor is None:
            return 0
        require(tensor.device == self._device, "its layers are on several devices; move the model to one GPU")
        require(
            tensor.dtype in (dtypes or [self._dtype]),
            "its layers have weights of several dtypes; convert the model to one",
        )
        require(
            tensor.layout == torch.strided and tensor.untyped_storage().nbytes(),
            "a weight is sparse, or has been freed",
        )
        require(tensor.shape == shape, MISFIT)
        require(tensor.is_contiguous(), NOT_CONTIGUOUS)
        return int(tensor.data_ptr())
