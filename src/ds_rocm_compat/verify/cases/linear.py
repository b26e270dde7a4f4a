"""Matrix products, int8 weights, and the layouts of heads for flash attention."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F

from ...ops import CORE, INFERENCE
from ..registry import UNTYPED, Shapes, check
from ..trial import NONE, Trial
from .norms import EPSILON, layer_norm_of, rms_norm_of
from .rowwise import GATED_GELU, GATED_SILU, GELU, RELU, activated

LAYOUTS = ("plain", "transposed", "int8")
PRODUCTS = Shapes(
    quick=[(3, 576, layout) for layout in LAYOUTS]
    + [(5, 72, "plain"), (1, 136, "plain"), (1, 136, "transposed")]
    + [(400, 256, layout) for layout in LAYOUTS[:2]],
    sweep=[
        (rows, width, layout)
        for rows, width in ((1, 64), (7, 100), (2, 136), (33, 256), (2, 1024))
        for layout in LAYOUTS
    ],
    draw=lambda random: (random.randint(1, 20), 4 * random.randint(2, 80), random.choice(LAYOUTS)),
)
HEADS = Shapes(
    quick=[(16, 40), (32, 64), (7, 80)],
    sweep=[(16, size) for size in range(8, 129, 8)],
    draw=lambda random: (random.randint(1, 128), random.randint(1, 128)),
)
TWO_PRODUCTS = 2  # slack: the rounded result of one product feeds the next


class Weight(NamedTuple):
    stored: torch.Tensor
    scales: torch.Tensor
    matrix: torch.Tensor  # [inputs, outputs]


def _weight(t: Trial, inputs: int, outputs: int, layout: str) -> Weight:
    if layout != "int8":
        matrix = t.random(inputs, outputs, scale=inputs**-0.5)
        return Weight(matrix.T.contiguous() if layout == "transposed" else matrix, NONE, matrix)
    stored = t.integers(-127, 128, outputs, inputs)
    scales = torch.tensor([1.0, 0.5, 1.5, 0.75]) / (73 * inputs**0.5)
    return Weight(stored, scales, t.rounded(stored.view(4, -1) * scales[:, None]).view(outputs, inputs).T)


def _flags(layout: str) -> tuple[bool, bool]:
    return layout == "int8", layout == "transposed"


def _inputs(t: Trial, rows: int, width: int) -> tuple[torch.Tensor, ...]:
    t.allocate_workspace(width)
    return t.random(1, rows, width), t.random(width, mean=1, scale=0.3), t.random(width, scale=0.3)


@check(INFERENCE, "vector_matmul_{}", PRODUCTS)
def vector_matmul(t: Trial, rows: int, width: int, layout: str) -> None:
    x, weight = _inputs(t, rows, width)[0], _weight(t, width, width + 8, layout)
    t.expect(t.call(x, weight.stored, False, weight.scales, *_flags(layout)), x @ weight.matrix)


@check(INFERENCE, "vector_matmul_{}")
def results_outlive_the_next_call(t: Trial) -> None:
    x, weight = _inputs(t, 3, 64)[0], _weight(t, 64, 64, "plain")
    first = t.call(x, weight.stored, False, NONE, False, False)
    second = t.call(first, weight.stored, False, NONE, False, False)
    t.expect(first, x @ weight.matrix)
    t.expect(second, x @ weight.matrix @ weight.matrix, TWO_PRODUCTS)


@check(INFERENCE, "qkv_gemm_{}", PRODUCTS)
def qkv_gemm(t: Trial, rows: int, width: int, layout: str) -> None:
    (x, gamma, beta), weight, bias = _inputs(t, rows, width), _weight(t, width, 3 * width, layout), t.random(3 * width)
    qkv, normed = t.call(x, weight.stored, weight.scales, bias, gamma, beta, EPSILON, True, *_flags(layout))
    t.expect(normed, layer_norm_of(x, gamma, beta))
    t.expect(qkv, layer_norm_of(x, gamma, beta) @ weight.matrix + bias)


@check(INFERENCE, "rms_qkv_gemm_{}", PRODUCTS)
def rms_qkv_gemm(t: Trial, rows: int, width: int, layout: str) -> None:
    (x, gamma, _), weight = _inputs(t, rows, width), _weight(t, width, 3 * width, layout)
    qkv, normed = t.call(x, weight.stored, weight.scales, gamma, EPSILON, *_flags(layout))
    t.expect(normed, rms_norm_of(x, gamma))
    t.expect(qkv, rms_norm_of(x, gamma) @ weight.matrix)


@check(INFERENCE, "mlp_gemm_{}", PRODUCTS)
def mlp_gemm(t: Trial, rows: int, width: int, layout: str) -> None:
    (x, gamma, beta), residual = _inputs(t, rows, width), t.random(1, rows, width)
    up, down = _weight(t, width, 2 * width, layout), _weight(t, 2 * width, width, layout)
    input_bias, bias, (is_int8, transposed) = t.random(width), t.random(2 * width), _flags(layout)
    for activation, sequential in ((GELU, True), (RELU, False)):
        tensors = (x, residual, input_bias, up.stored, down.stored, bias, gamma, beta)
        output, normed = t.call(
            *tensors, EPSILON, True, sequential, up.scales, down.scales, is_int8, activation, transposed
        )
        expected = layer_norm_of(x + residual + input_bias if sequential else residual, gamma, beta)
        t.expect(normed, expected)
        t.expect(output, activated(expected @ up.matrix + bias, activation) @ down.matrix, TWO_PRODUCTS)


@check(INFERENCE, "rms_mlp_gemm_{}", PRODUCTS)
def rms_mlp_gemm(t: Trial, rows: int, width: int, layout: str) -> None:
    (x, gamma, _), (is_int8, transposed) = _inputs(t, rows, width), _flags(layout)
    up = _weight(t, width, 2 * width, layout)
    for activation in (GELU, RELU, GATED_GELU, GATED_SILU):
        residual, down = (
            t.random(1, rows, width),
            _weight(t, width if activation >= GATED_GELU else 2 * width, width, layout),
        )
        tensors = (x, residual, up.stored, down.stored, gamma)
        output, total = t.call(*tensors, EPSILON, up.scales, down.scales, is_int8, activation, transposed)
        t.expect(total, x + residual)
        t.expect(
            output, activated(rms_norm_of(x + residual, gamma) @ up.matrix, activation) @ down.matrix, TWO_PRODUCTS
        )


@check(INFERENCE, "fused_gemm_gelu_{}", PRODUCTS)
def fused_gemm_gelu(t: Trial, rows: int, width: int, layout: str) -> None:
    x, bias = _inputs(t, rows, width)[0], t.random(2 * width)
    up, down = _weight(t, width, 2 * width, layout), _weight(t, 2 * width, width, layout)
    actual = t.call(x, up.stored, up.scales, bias, down.stored, down.scales, *_flags(layout))
    t.expect(actual, activated(x @ up.matrix + bias, GELU) @ down.matrix, TWO_PRODUCTS)


@check(INFERENCE, "dequantize_{}", Shapes([(8, 64), (12, 102), (4, 4104)]))
def dequantize(t: Trial, rows: int, width: int) -> None:
    weight = _weight(t, width, rows, "int8")
    t.expect(t.call(weight.stored, weight.scales, 4), weight.matrix.T)


@check(INFERENCE, "einsum_sec_sm_ecm_{}", Shapes([(8, 2, 4, 64), (5, 3, 7, 33)]))
def einsum_sec_sm_ecm(t: Trial, s: int, e: int, c: int, m: int) -> None:
    t.allocate_workspace(m)
    sec, sm = t.random(s, e, c), t.random(s, m)
    for stored in (t.gpu(sm), t.gpu(sm).T.contiguous().T):
        t.expect(t.call(sec, stored), torch.einsum("sec,sm->ecm", sec, sm))


def _padded(heads: torch.Tensor, tokens: int) -> torch.Tensor:
    size = heads.shape[-1]
    return F.pad(heads, (0, (32 if size < 32 else 64 if size < 64 else 128) - size, 0, tokens - heads.shape[-2]))


@check(INFERENCE, "linear_layer_{}", HEADS)
def linear_layer(t: Trial, tokens: int, head_size: int) -> None:
    width = 2 * head_size
    t.allocate_workspace(width, 2, 2, tokens=512)
    x, weight, bias = t.random(2, tokens, width), _weight(t, width, 3 * width, "transposed"), t.random(3 * width)
    t.expect(t.call(x, weight.stored, NONE, False, False, 2, True, 1e4), x @ weight.matrix)
    qkv = (x @ weight.matrix + bias).view(2, tokens, 3, 2, head_size).permute(2, 0, 3, 1, 4)
    t.expect(t.call(x, weight.stored, bias, True, True, 2, True, 1e4), _padded(qkv, tokens) if head_size % 64 else qkv)


@check(INFERENCE, "add_padding_{}", HEADS)
def add_padding(t: Trial, tokens: int, head_size: int) -> None:
    t.allocate_workspace(256, 2, 2, tokens=512)
    inputs = [t.random(2, 2, length, head_size) for length in (tokens, 77, 77)]
    for actual, given, length in zip(t.call(*inputs), inputs, (tokens, 128, 128)):
        t.expect(actual, _padded(given, length), slack=0)


@check(INFERENCE, "pad_transform_{}", HEADS)
def pad_transform(t: Trial, tokens: int, head_size: int) -> None:
    t.allocate_workspace(256, 2, 2, tokens=512)
    inputs = [t.random(2, length, 2 * head_size) for length in (tokens, 76, 76)]
    for pad in (False, True):
        for actual, given, length in zip(t.call(*inputs, 2, pad), inputs, (tokens, 128, 128)):
            by_head = given.unflatten(2, (2, head_size)).transpose(1, 2)
            t.expect(actual, _padded(by_head, length) if pad else by_head, slack=0)


MATRICES = Shapes(
    [(3, 64, 64), (5, 33, 70), (1, 1032, 9), (400, 256, 256)],
    draw=lambda random: tuple(random.randint(2, 200) for _ in range(3)),
)


@check(CORE, "blas_linear", MATRICES)
def blas_linear(t: Trial, rows: int, inputs: int, outputs: int) -> None:
    x, weight = t.random(rows, inputs), t.random(outputs, inputs)
    for stored in (t.gpu(weight), t.gpu(weight).T.contiguous().T):
        output = t.unwritten(rows, outputs)
        t.call(output, x, stored)
        t.expect(t.gpu(output), x @ weight.T)


@check(CORE, "blas_4d_matmul", MATRICES)
def blas_4d_matmul(t: Trial, rows: int, inputs: int, outputs: int) -> None:
    x, weight, output = t.random(2, 3, rows, inputs), t.random(2, 3, outputs, inputs), t.unwritten(2, 3, rows, outputs)
    t.call(output, x, weight)
    t.expect(t.gpu(output), x @ weight.mT)


@check(CORE, "create_handle", dtypes=UNTYPED)
def create_handle(t: Trial) -> None:
    t.holds(t.call() is None, "it returns nothing")
