"""Rounding may fall either way at a tie, so codes are judged by the values that they stand for."""

from __future__ import annotations

import re
from typing import Any

import torch

from ..registry import Shapes, check
from ..trial import Trial

OP, HALF = "quantizer", ("fp16",)
FORMATS = [(bits, symmetric) for bits in (8, 4) for symmetric in (True, False)]
GROUPS = Shapes(
    quick=[(4, size) for size in (16, 100, 256, 2048, 16392)],
    sweep=[(4, size) for size in (*range(8, 1025, 8), 4096, 4104, 8192, 12288, 16384, 40960, 40968)],
    draw=lambda random: (4 * random.randint(1, 9), 2 * random.randint(2, 2000)),
)
FEW_GROUPS = Shapes(GROUPS.quick, [(4, size) for size in (8, 136, 512, 8200, 40960, 40968, 98312)], GROUPS.draw)
REDUCED_GROUPS = Shapes([(4, 64), (4, 100), (4, 2048)], FEW_GROUPS.sweep[1:])
# With eight groups, each device has more than one.
LOCO_GROUPS = Shapes([*FEW_GROUPS.quick, (8, 100)], [*FEW_GROUPS.sweep, (4, 40000)], FEW_GROUPS.draw)
LOCO_REDUCED_GROUPS = Shapes([*REDUCED_GROUPS.quick, (4, 256), (8, 100)], REDUCED_GROUPS.sweep)


def _kind(t: Trial, symmetric: bool) -> Any:
    return t.module.Symmetric if symmetric else t.module.Asymmetric


def _decoded(codes: torch.Tensor, parameters: torch.Tensor, bits: int) -> torch.Tensor:
    codes, parameters = codes.cpu().long(), parameters.cpu().double()
    if bits == 4:
        codes = torch.stack([codes >> 4, ((codes & 15) ^ 8) - 8], -1)
    return codes.view(len(parameters), -1) * parameters[:, :1] + parameters[:, 1:].sum(1, keepdim=True)


def _expect_quantized(t: Trial, result: list[torch.Tensor], values: torch.Tensor, bits: int, symmetric: bool) -> None:
    """`values` has a row for each group, with both signs in it. Only the top code may be a whole step off."""
    span = 2 * values.abs().amax(1) if symmetric else values.amax(1) - values.amin(1)
    t.expect(result[1][:, 0], (span / 2**bits).float())
    steps = (values - _decoded(result[0], result[1], bits)) / (span / 2**bits)[:, None]
    noise = 0.01 + t.tolerance * 2**bits / 4
    allowed = torch.where(values.amax(1, keepdim=True) - values < (span / 2**bits)[:, None], 1, 0.5) + noise
    t.holds((steps.abs() <= allowed).all(), f"{bits}-bit codes are the nearest")


def _values(t: Trial, groups: int, size: int) -> torch.Tensor:
    values = t.random(groups, size)
    values[:, 0], values[:, 1] = 1, -0.5
    return values


def _random_codes(t: Trial, groups: int, size: int, bits: int, symmetric: bool) -> list[torch.Tensor]:
    parameters = torch.cat([t.random(groups, 1).abs() + 0.5, t.random(groups, 1 - symmetric)], 1) / 2**bits
    return [t.integers(-128, 128, groups * size * bits // 8), parameters.float()]


@check(OP, "quantize", GROUPS)
def quantize(t: Trial, groups: int, size: int) -> None:
    values = _values(t, groups, size)
    for bits, symmetric in FORMATS:
        _expect_quantized(t, t.call(values, groups, bits, _kind(t, symmetric)), values, bits, symmetric)


@check(OP, "dequantize", FEW_GROUPS, HALF)
@check(OP, "dequantize_fp32", FEW_GROUPS, ("fp32",))
def dequantize(t: Trial, groups: int, size: int) -> None:
    for bits, symmetric in FORMATS:
        codes, parameters = _random_codes(t, groups, size, bits, symmetric)
        t.expect(
            t.call(codes, parameters, groups, bits, _kind(t, symmetric)), _decoded(codes, parameters, bits).flatten()
        )


@check(OP, "dequantize_int8_to_half_experimental", Shapes([(3, 16), (64, 32), (32, 10)]), HALF)
@check(OP, "dequantize_int4_to_half_experimental", Shapes([(3, 16), (64, 32), (32, 10)]), HALF)
def dequantize_unsigned(t: Trial, groups: int, size: int) -> None:
    packed = "int4" in t.function
    stored = t.integers(0, 256, groups, size // (1 + packed), dtype=torch.uint8)
    codes = torch.stack([stored >> 4, stored & 15], -1).flatten(1) if packed else stored
    scales, minima = t.random(groups, 1, mean=20), t.random(groups, 1)
    t.expect(t.call(stored, scales, minima, groups, size), codes / scales + minima)


def _swizzled(values: torch.Tensor) -> torch.Tensor:
    """For 2 nodes of 2 devices."""
    return values.view(2, 2, -1).transpose(0, 1).reshape(values.shape)


@check(OP, "swizzle_quant", FEW_GROUPS, HALF)
def swizzle_quant(t: Trial, groups: int, size: int) -> None:
    values = _values(t, groups, size)
    for bits, symmetric in FORMATS:
        _expect_quantized(
            t, t.call(values, groups, bits, _kind(t, symmetric), 1, 2, 2), _swizzled(values), bits, symmetric
        )


@check(OP, "quantized_reduction", REDUCED_GROUPS, HALF)
def quantized_reduction(t: Trial, groups: int, size: int) -> None:
    for bits, symmetric in FORMATS:
        codes, parameters = _random_codes(t, 2 * groups, size, bits, symmetric)
        total = _decoded(codes, parameters, bits).view(2, groups, size).sum(0)
        _expect_quantized(
            t, t.call(codes, parameters, 2 * groups, groups, bits, _kind(t, symmetric), 2), total, bits, symmetric
        )


@check(OP, "swizzle_quant", Shapes([(100,), (256,)]))
def swizzle_in_stages(t: Trial, size: int) -> None:
    values = _values(t, 48, size)
    expected = values.view(3, 4, 2, -1).permute(2, 1, 0, 3).reshape(values.shape)
    _expect_quantized(t, t.call(values, 48, 8, _kind(t, True), 2, 3, 4), expected, 8, True)


@check(OP, "quantized_reduction", Shapes([(2,), (8,)]), HALF)
def reduction_into_other_groups(t: Trial, groups: int) -> None:
    codes, parameters = _random_codes(t, 12, 48, 4, False)
    total = _decoded(codes, parameters, 4).view(3, groups, -1).sum(0)
    _expect_quantized(t, t.call(codes, parameters, 12, groups, 4, _kind(t, False), 3), total, 4, False)


def _expect_feedback(
    t: Trial, result: list[torch.Tensor], values: torch.Tensor, error: torch.Tensor, bits: int, symmetric: bool
) -> None:
    _expect_quantized(t, result, values + error, bits, symmetric)
    t.expect(t.gpu(error), error.lerp(values + error - _decoded(result[0], result[1], bits), 0.25), slack=4)


@check(OP, "loco_swizzle_quant", LOCO_GROUPS, HALF, in_every_release=False)
def loco_swizzle_quant(t: Trial, groups: int, size: int) -> None:
    for bits, symmetric in FORMATS:
        values, error = _values(t, groups, size), t.random(groups, size, scale=0.2)
        result = t.call(values, error, 0.75, groups, bits, _kind(t, symmetric), 1, 2, 2)
        _expect_feedback(t, result, _swizzled(values), error, bits, symmetric)


@check(OP, "loco_quantized_reduction", LOCO_REDUCED_GROUPS, HALF, in_every_release=False)
def loco_quantized_reduction(t: Trial, groups: int, size: int) -> None:
    for bits, symmetric in FORMATS:
        codes, parameters = _random_codes(t, 2 * groups, size, bits, symmetric)
        total = _decoded(codes, parameters, bits).view(2, groups, size).sum(0)
        error = t.random(groups, size, scale=0.2)
        result = t.call(codes, parameters, error, 0.75, 2 * groups, groups, bits, _kind(t, symmetric), 2)
        _expect_feedback(t, result, total, error, bits, symmetric)


def fake_quantize(t: Trial, groups: int, size: int) -> None:
    values = _values(t, groups, size)
    values[0, 0] = values[0].abs().max()  # so that the top of the range is met
    highest = (values if "asym" in t.function else values.abs()).amax(1, keepdim=True)
    lowest = values.amin(1, keepdim=True) if "asym" in t.function else -highest
    step, result = (highest - lowest) / 16, t.call(values, groups, 4).cpu().double()
    codes = (result - lowest) / step
    t.holds((codes - codes.round()).abs().max() < 0.02, "results lie on the 4-bit grid")
    top = 16 if t.function.startswith("ds_quantize_asym") else 15  # as on NVIDIA, that one has a code too many
    t.holds(codes.round().max() == top, f"the highest code is {top}")
    exact = ((values - lowest) / step).clamp(max=top)
    t.holds((codes - exact).abs().max() < (1.02 if "_sr_" in t.function else 0.52), "results are near")
    t.holds(((result - values) / step).mean().abs() < 0.1, "rounding is unbiased")


for _name in ("quantize", "sr_quantize", "quantize_asym", "sr_quantize_asym"):
    check(OP, f"ds_{_name}_{{}}", Shapes([(2, 1024), (3, 1001)]), ("fp32", "fp16"), in_every_release=False)(
        fake_quantize
    )


FLOAT_FORMATS = ((8, 3), (12, 4), (6, 2), (4, 1))  # bits, of which the mantissa has
FLOAT_GROUPS = Shapes(
    [(8, 512), (3, 128)], [(5, size) for size in (8, 256, 264, 1024, 1536)] + [(1, 64), (12, 64), (33, 64)]
)
SIXTEEN_BITS = ("fp16", "bf16")


def _tensor_count(t: Trial, function: str) -> int:
    """Releases differ in whether they take an output, and a tensor of scales."""
    return len(re.findall(r"arg\d+: torch.Tensor", getattr(t.module, function).__doc__))


def _float_codes(t: Trial, values: torch.Tensor, bits: int, mantissa: int, stochastic: int = 0) -> Any:
    groups, size = values.shape
    output = torch.ones(groups, size * bits // 8 + 4, dtype=torch.uint8)
    tensors = [[values], [output, values], [output, values, torch.ones(groups, 1)]][_tensor_count(t, "quantize") - 1]
    return t.call(*tensors, size, stochastic, bits, mantissa, function="quantize")


def _expect_near(t: Trial, actual: torch.Tensor, values: torch.Tensor, bits: int, mantissa: int) -> None:
    """Within a step of the mantissa, or within the format's smallest normal number."""
    smallest = {8: 2**-6 / 480, 12: 0.0, 6: 2**-2 / 28, 4: 1 / 6}[bits] * values.abs().amax(1, keepdim=True)
    allowed = torch.maximum(values.abs() * (2**-mantissa + t.tolerance), smallest * (1 + t.tolerance) + 1e-6)
    t.holds(((actual.cpu().double() - values).abs() <= allowed).all(), f"fp{bits} keeps each value")


@check("fp_quantizer", "quantize", FLOAT_GROUPS, SIXTEEN_BITS)
@check("fp_quantizer", "dequantize", FLOAT_GROUPS, SIXTEEN_BITS)
def float_round_trip(t: Trial, groups: int, size: int) -> None:
    values = t.random(groups, size)
    for bits, mantissa in FLOAT_FORMATS:
        tensors = [t.unwritten(groups, size), _float_codes(t, values, bits, mantissa), torch.ones(groups, 1)]
        t.call(*tensors[: _tensor_count(t, "dequantize")], size, mantissa, bits - mantissa - 1, function="dequantize")
        _expect_near(t, t.gpu(tensors[0]), values, bits, mantissa)


@check("fp_quantizer", "quantize", dtypes=SIXTEEN_BITS)
def float_zeros_and_subnormals(t: Trial) -> None:
    for bits, mantissa, largest, smallest in ((8, 3, 480, 2**-9), (6, 2, 28, 2**-4), (4, 1, 6, 0.5)):
        values = t.rounded(torch.tensor([[largest, 0, 1, -0.0, 2, smallest, -smallest, 0] * 8] * 8))
        tensors = [t.unwritten(8, 64), _float_codes(t, values, bits, mantissa), torch.ones(8, 1)]
        t.call(*tensors[: _tensor_count(t, "dequantize")], 64, mantissa, bits - mantissa - 1, function="dequantize")
        t.holds(t.gpu(tensors[0]).cpu().double().equal(values.double()), f"fp{bits} holds these values exactly")


@check("fp_quantizer", "quantize", dtypes=("bf16",))
def stochastic_rounding_has_no_bias(t: Trial) -> None:
    values = torch.full((8, 512), 8.25, dtype=torch.float64).index_fill(1, torch.tensor(0), 480)  # between 8 and 9
    tensors = [t.unwritten(8, 512), _float_codes(t, values, 8, 3, stochastic=1), torch.ones(8, 1)]
    t.call(*tensors[: _tensor_count(t, "dequantize")], 512, 3, 4, function="dequantize")
    t.holds(abs(t.gpu(tensors[0]).cpu()[:, 1:].double().mean() - 8.25) < 0.03, "a quarter of the values round up")


@check("fp_quantizer", "selective_dequantize", dtypes=SIXTEEN_BITS, in_every_release=False)
def selective_dequantize(t: Trial) -> None:
    values, output, chosen = t.random(5, 128), t.unwritten(2, 128), torch.tensor([4, 1], dtype=torch.int32)
    t.call(output, _float_codes(t, values, 8, 3), chosen, 128, 3, 4)
    _expect_near(t, t.gpu(output), values[chosen], 8, 3)


@check("fp_quantizer", "get_scales", dtypes=("bf16",), in_every_release=False)
def get_scales(t: Trial) -> None:
    values = t.random(8, 128)
    stored = _float_codes(t, values, 8, 3)[:, 128:].contiguous()
    t.expect(t.call(stored, 8), (values.abs().amax(1, keepdim=True) / 480).float())


@check("fp_quantizer", "quantize", Shapes([(2048, "at most 1536"), (100, "divisible by 8|multiple of 8")]), ("bf16",))
def float_group_that_no_kernel_serves(t: Trial, size: int, complaint: str) -> None:
    with t.raises(complaint):
        _float_codes(t, t.random(8, size), 8, 3)


@check("fp_quantizer", "selective_dequantize", dtypes=("bf16",), in_every_release=False)
def tensors_that_the_kernels_would_misread(t: Trial) -> None:
    codes, chosen = _float_codes(t, t.random(6, 128), 8, 3), torch.tensor([4, 1], dtype=torch.int32)
    with t.raises("int32"):
        t.call(t.unwritten(2, 128), codes, chosen.long(), 128, 3, 4)
    with t.raises("contiguous"):
        t.call(t.unwritten(2, 128), codes[::2], chosen // 2, 128, 3, 4)
