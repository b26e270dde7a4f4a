"""Matmuls with weights of 4 and 8 bits, alone and in a decoder."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from ...builders.loading import OwnBuilder
from ...models.fused import quantized_linear, self_check
from ...models.fused.decoder import Context, Decoder, Inputs
from ...models.fused.integer_weights import IntegerWeights, pack
from ...models.fused.spec import Attention, CacheGroup, Linear, Matrix
from ...ops import INTEGERS
from ..registry import Shapes, check
from ..trial import Trial
from .decoder import STYLES, on_gpu, random_layer

# Bits, inputs in a group (0 for all), whether there are zero points, and the scales' dtype if it is not the inputs'.
FORMATS = {
    "int4": (4, 32, False, None),
    "int8": (8, 32, False, None),
    "int4, groups of 128, zero points": (4, 128, True, torch.float16),
    "int8, one group, zero points": (8, 0, True, torch.float32),
}
# Outputs, inputs, rows and format.
MATMULS = Shapes(
    quick=[
        *((37, 384, rows, name) for name in FORMATS for rows in (1, 6, 19)),
        *((outputs, inputs, 1, name) for outputs, inputs in ((1, 32), (9, 8224)) for name in ("int4", "int8")),
    ],
    sweep=[
        *((outputs, 128, 3, name) for outputs in (7, 8, 4099) for name in FORMATS),
        *((5, inputs, 4, name) for inputs in (96, 2080, 14336) for name in ("int4", "int8")),
    ],
    draw=lambda random: (
        random.randint(1, 300),
        128 * random.randint(1, 20),
        random.randint(1, 24),
        random.choice(list(FORMATS)),
    ),
)


def random_weights(t: Trial, outputs: int, inputs: int, name: str) -> tuple[IntegerWeights, torch.Tensor]:
    """On the GPU, and their exact values."""
    bits, group, has_zero_points, scale_dtype = FORMATS[name]
    groups = inputs // (group or inputs)
    codes, zero_points = (t.integers(0, 1 << bits, outputs, count, dtype=torch.uint8) for count in (inputs, groups))
    scales = t.random(outputs, groups, scale=2 * inputs**-0.5 / (1 << bits)).to(scale_dtype or t.dtype)
    middles = zero_points.double()[..., None] if has_zero_points else 1 << bits - 1
    exact = (codes.double().view(outputs, groups, -1) - middles) * scales[..., None]
    on_device = IntegerWeights(
        pack(codes, bits).cuda(), scales.cuda(), zero_points.cuda() if has_zero_points else None, bits
    )
    return on_device, exact.flatten(1)


@check(INTEGERS, "kernels", MATMULS, dtypes=("fp16", "bf16"))
def matmul(t: Trial, outputs: int, inputs: int, rows: int, name: str) -> None:
    weights, exact = random_weights(t, outputs, inputs, name)
    x, bias = t.random(rows, inputs, mean=0.3), t.random(outputs)
    x[0, 5], x[-1, 32:64] = 60, 0  # an outlier, and a run with no scale
    t.expect(quantized_linear.multiply(t.gpu(x), Matrix(weights, t.gpu(bias))), x @ exact.t() + bias)
    t.holds(weights.to(torch.float64).cpu().equal(exact), "torch dequantizes them exactly")


@check(
    INTEGERS,
    "kernels",
    Shapes([(name, value) for name in ("int4", "int8") for value in (math.nan, math.inf)]),
    dtypes=("bf16",),
)
def inputs_that_are_not_finite(t: Trial, name: str, value: float) -> None:
    x = t.random(2, 64)
    x[1, 43] = value
    result = quantized_linear.multiply(t.gpu(x), Matrix(random_weights(t, 5, 64, name)[0], None)).cpu()
    t.holds(result[0].isfinite().all() and not result[1].isfinite().any(), "they reach their own row's results alone")


LAYERS = Shapes(
    [(style, name, batch) for style, name in zip(("llama", "relu", "qwen", "gemma"), FORMATS) for batch in (1, 5, 18)]
)


@check(INTEGERS, "kernels", LAYERS)
def decoder_layer(t: Trial, style: str, name: str, batch: int) -> None:
    """With its norms, gates, biases and parts of odd sizes. The self-check holds each branch to fp64."""

    def quantized(step: Any) -> Any:
        if not isinstance(step, Linear):
            return step
        parts = [Matrix(random_weights(t, len(part.weight), step.inputs, name)[0], part.bias) for part in step.parts]
        return dataclasses.replace(step, parts=parts)

    layer = [*map(quantized, on_gpu(t, random_layer(t, 128, 384, Attention(64, 1, 2, 0.7), STYLES[style].split())))]
    decoder = Decoder(OwnBuilder().load(), [layer])
    decoder.largest_gemv_batch = 16
    cache = t.random(2, batch, 1, 4, 8)
    cache[..., 2:] = 0
    inputs = Inputs(t.gpu(t.random(batch, 1, 128)), Context([CacheGroup(t.gpu(cache), 0, 3)], 3))
    result, fault = self_check.run_and_check(decoder, [layer], None, inputs)
    t.holds(not fault and result.isfinite().all(), f"{fault or 'the result'} is right")
