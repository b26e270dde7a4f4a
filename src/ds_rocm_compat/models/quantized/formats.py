"""Reads one layer's tensors in the formats of compressed-tensors, GPTQ and AWQ, without loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..fused.integer_weights import RUN, IntegerWeights, pack, unpack
from ..precision import DTYPES
from ..unsupported import require

COMPRESSED, GPTQ, AWQ = "compressed-tensors", "gptq", "awq"
# A layer's tensors, its codes first.
TENSORS = {
    COMPRESSED: ("weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx"),
    GPTQ: ("qweight", "scales", "qzeros", "g_idx"),
    AWQ: ("qweight", "scales", "qzeros"),
}
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs in their word
_ACT_ORDER = "its quantized weights are in the order of their activations (act-order)"
_MISFIT = "the shapes of its quantized weights do not fit its layers"


def _word(setting: Any) -> str:
    """It may be an enum."""
    return str(getattr(setting, "value", setting)).lower()


class Format:
    """Making one raises Unsupported for a variant that the kernels do not compute."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.method = _word(settings.get("quant_method", "bitsandbytes"))
        require(self.method in TENSORS, f"it is quantized with {self.method}, and we read only {', '.join(TENSORS)}")
        self.names, self.is_symmetric = TENSORS[self.method], self.method == GPTQ and settings.get("sym", True)
        if self.method == COMPRESSED:
            _require_integer_weights_alone({**settings, **(settings.get("quantization_config") or {})})
            return
        layouts = ("gptq", "gptq_v2") if self.method == GPTQ else ("gemm",)
        layout = _word(next(filter(None, map(settings.get, ("checkpoint_format", "format", "version"))), layouts[0]))
        require(layout in layouts, f"its {self.method} weights have the layout {layout}")
        require(
            not (settings.get("rotation") or settings.get("adapter")), "its quantization has a rotation or an adapter"
        )
        self.has_lowered_zero_points = layout == "gptq"

    def check(self, tensors: Mapping[str, Tensor], outputs: int, inputs: int) -> None:
        """All that `read` needs of them."""
        codes, scales, zero_points = map(tensors.get, self.names[:3])
        assert codes is not None
        require(scales is not None and codes.dim() == scales.dim() == 2 and codes.dtype == torch.int32, _MISFIT)
        assert scales is not None
        bits, groups = codes.numel() * 32 // (outputs * inputs), scales.numel() // outputs
        require(inputs % RUN == 0, f"a quantized layer has {inputs} inputs, which is not a multiple of {RUN}")
        require(bits == 4 or (bits == 8 and self.method != AWQ), f"its weights have {bits} bits")
        require(groups and inputs % (groups * RUN) == 0, f"its groups of weights are not a multiple of {RUN}")
        words = -(-outputs * bits // 32)
        shapes = {
            COMPRESSED: [(outputs, inputs * bits // 32), (outputs, groups), (words, groups)],
            GPTQ: [(inputs * bits // 32, outputs), (groups, outputs), (groups, words)],
            AWQ: [(inputs, words), (groups, outputs), (groups, words)],
        }[self.method]
        require([codes.shape, scales.shape] == shapes[:2] and scales.dtype in DTYPES, _MISFIT)
        has_zero_points = zero_points is not None and (zero_points.shape, zero_points.dtype) == (shapes[2], torch.int32)
        require(has_zero_points or (zero_points is None and self.method == COMPRESSED), _MISFIT)
        if (order := tensors.get("g_idx", tensors.get("weight_g_idx"))) is not None:
            require(order.cpu().long().equal(torch.arange(inputs, device="cpu") // (inputs // groups)), _ACT_ORDER)

    def read(self, tensors: Mapping[str, Tensor], outputs: int, inputs: int, device: torch.device) -> IntegerWeights:
        codes, scales, zero_points = (
            tensors[name].detach().to(device) if name in tensors else None for name in self.names[:3]
        )
        assert codes is not None and scales is not None
        bits = codes.numel() * 32 // (outputs * inputs)
        if self.method == COMPRESSED:
            zero_points = None if zero_points is None else unpack(zero_points.t(), bits)
        elif self.method == GPTQ:
            assert zero_points is not None
            if self.has_lowered_zero_points:  # by 1, with a borrow between neighbours
                zero_points = zero_points + (0x11111111 if bits == 4 else 0x01010101)
            codes, scales, zero_points = codes.t(), scales.t(), unpack(zero_points, bits)
        else:
            assert zero_points is not None
            codes, zero_points = (
                unpack(words, 4).unflatten(1, (-1, 8))[..., AWQ_PLACES].flatten(1) for words in (codes, zero_points)
            )
            codes, scales = pack(codes[:, :outputs].t(), 4), scales.t()
        if zero_points is not None:
            zero_points = zero_points[:, :outputs].t()
            zero_points = None if self.is_symmetric and (zero_points == 1 << bits - 1).all() else zero_points
        # The kernels need a power of two in each group, or one group.
        size = inputs // scales.shape[1]
        copies = 1 if size == inputs else size // (size & -size)
        if zero_points is not None:
            zero_points = zero_points.repeat_interleave(copies, 1).contiguous()
        return IntegerWeights(codes.contiguous(), scales.repeat_interleave(copies, 1).contiguous(), zero_points, bits)


def _require_integer_weights_alone(settings: Mapping[str, Any]) -> None:
    for group in (settings.get("config_groups") or {}).values():
        require(isinstance(group, Mapping), f"it is quantized as {group}")
        has_activations = group.get("input_activations") or group.get("output_activations")
        require(not has_activations, "its activations are quantized too")
        weights = group.get("weights") or {}
        require(_word(weights.get("type", "int")) == "int", "its quantized weights are floating-point numbers")
        require(_word(weights.get("actorder")) not in ("group", "dynamic", "true"), _ACT_ORDER)
        layout = _word(group.get("format") or settings.get("format"))
        require(layout == "pack-quantized", f"its quantized weights have the layout {layout}")
    require(not settings.get("kv_cache_scheme"), "its KV cache is quantized too")
    require(not settings.get("transform_config"), "its quantization has a rotation")
    require(_word((settings.get("sparsity_config") or {}).get("format", "dense")) == "dense", "its weights are sparse")
