"""The module that holds integer weights. Users' pickles name it."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...builders.loading import OwnBuilder
from ...messages import CompatError, warn
from ..precision import DTYPES, autocast_dtype
from ..unsupported import Unsupported, require
from . import reference, self_check
from .abi import abi_of, launch_on, stream_of
from .bound import is_enabled, is_out_of_memory
from .decoder import LARGEST_INTEGER_BATCH
from .integer_weights import IntegerWeights, pack, unpack
from .packing import Packer
from .spec import Linear, Matrix

_verdicts: dict[object, bool] = {}  # of the self-check, for each kind of call


class QuantizedLinear(nn.Module):  # type: ignore[misc]
    """A linear layer with weights of 4 or 8 bits. Its `state_dict` is in the format of compressed-tensors."""

    def __init__(self, weights: IntegerWeights, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weights.shape
        self.bits = weights.bits
        self.register_buffer("weight_packed", weights.codes)
        self.register_buffer("weight_scale", weights.scales)
        self.register_buffer("weight_zero_point", weights.zero_points)
        self.register_parameter("bias", bias)

    @property
    def weights(self) -> IntegerWeights:
        buffers = self._buffers
        return IntegerWeights(
            buffers["weight_packed"], buffers["weight_scale"], buffers["weight_zero_point"], self.bits
        )

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{sizes}, bits={self.bits}, group_size={self.weights.group_size}"

    def forward(self, x: Tensor) -> Tensor:
        dtype = (x.is_cuda and autocast_dtype()) or x.dtype
        matrix = Matrix(self.weights, None if self.bias is None else self.bias.to(dtype))
        return (
            _Matmul.apply(x.to(dtype), matrix.bias, matrix.weight)
            if torch.is_grad_enabled()
            else _product(x.to(dtype), matrix)
        )

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}weight_shape"] = torch.tensor(self.weights.shape, device="cpu")
        if self.weight_zero_point is not None:
            state[f"{prefix}weight_zero_point"] = pack(self.weight_zero_point.t(), self.bits).t().contiguous()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        state.pop(f"{prefix}weight_shape", None)
        if (packed := state.get(f"{prefix}weight_zero_point")) is not None:
            state[f"{prefix}weight_zero_point"] = unpack(packed.t(), self.bits)[:, : self.out_features].t().contiguous()
        super()._load_from_state_dict(state, prefix, *others)


class _Matmul(torch.autograd.Function):  # type: ignore[misc]
    """Autograd would keep every dequantized matrix until the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, bias: Tensor | None, weights: IntegerWeights) -> Tensor:
        context.weights = weights
        return _product(x, Matrix(weights, bias)).clone()  # a view could not be changed in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        for_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0) if context.needs_input_grad[1] else None
        return gradient @ context.weights.to(gradient.dtype), for_bias, None


def _product(x: Tensor, matrix: Matrix) -> Tensor:
    is_plain = not torch.compiler.is_compiling() and type(x) is Tensor and x.is_cuda and x.dtype in DTYPES
    if is_plain and x.numel() and x.shape[-1] == matrix.weight.shape[1] and is_enabled() and not torch.jit.is_tracing():
        with contextlib.suppress(Unsupported):
            return _checked_product(x.reshape(-1, x.shape[-1]).contiguous(), matrix).view(*x.shape[:-1], -1)
    pieces = matrix.weight.split(max(1, 4 * reference.WEIGHTS_AT_ONCE // matrix.weight.shape[1]))
    sums = torch.cat([F.linear(x, piece.to(x.dtype)) for piece in pieces], -1)
    return sums if matrix.bias is None else sums + matrix.bias


def _checked_product(x: Tensor, matrix: Matrix) -> Tensor:
    weights: Any = matrix.weight
    way = len(x) > 1, len(x) > LARGEST_INTEGER_BATCH
    kind = x.device, x.dtype, way, weights.shape, weights.format
    if _verdicts.get(kind):
        return multiply(x, matrix)
    require(kind not in _verdicts and not torch.cuda.is_current_stream_capturing(), "it has not passed the self-check")
    try:
        result = multiply(x, matrix)
        fault = "" if self_check.product_agrees(result, x, matrix) else "gave a wrong result; please report this"
    except (CompatError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        fault = f"are not available. {error}"
    if fault and all(_verdicts.values()):
        warn(f"a quantized layer runs on torch, because its kernels {fault}")
    _verdicts[kind] = not fault
    require(not fault, fault)
    return result


def multiply(x: Tensor, matrix: Matrix) -> Tensor:
    """Of contiguous rows, on the kernels: as a decoder that has only a head."""
    kernels, (rows, width) = OwnBuilder().load(), x.shape
    require(x.numel() < 2**31, "there are many rows")
    abi = abi_of(kernels)
    linear = Packer(abi, x.device, x.dtype, width).pack_linear(Linear([matrix]))
    result, operand = x.new_empty(rows, len(matrix.weight)), torch.empty_like(x)
    call = abi.Call(
        width=width,
        batch=rows,
        tokens=1,
        uses_blas=rows > LARGEST_INTEGER_BATCH,
        head=ctypes.addressof(linear),
        device=x.device.index,
        stream=stream_of(x.device),
    )
    for name, tensor in (("input", x), ("logits", result), ("operand", operand)):
        setattr(call, name, abi.Array(data=tensor.data_ptr(), type=abi.types[x.dtype]))
    scratch = x.new_empty(kernels.scratch_floats(call), dtype=torch.float32)
    call.scratch = scratch.data_ptr()
    launch_on(x.device, kernels.step, call)
    return result
