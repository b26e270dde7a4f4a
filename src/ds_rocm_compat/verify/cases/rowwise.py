"""Biases, activations and residual sums."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from ...ops import CORE, INFERENCE
from ..registry import Shapes, check
from ..trial import NONE, Trial

GELU, RELU, GATED_GELU, GATED_SILU = 1, 2, 3, 4  # DeepSpeed's ActivationFuncType
ROWS = Shapes(
    quick=[(3, 8), (5, 102), (3, 768), (2, 8200)],
    sweep=[(3, width) for width in (*range(8, 1025, 8), 2, 4094, 4096, 8192, 16392, 28672, 57344, 57360)]
    + [(0, 8), (1031, 16)],
    draw=lambda random: (random.randint(1, 40), random.randint(1, 300) * random.choice((2, 16))),
)


def gelu(values: torch.Tensor) -> torch.Tensor:
    return F.gelu(values, approximate="tanh")


def activated(values: torch.Tensor, activation: int) -> torch.Tensor:
    if activation in (GELU, RELU):
        return gelu(values) if activation == GELU else values.relu()
    value, gate = values.chunk(2, -1)
    return value * (F.gelu(gate) if activation == GATED_GELU else F.silu(gate))


@check(INFERENCE, "bias_add_{}", ROWS)
def bias_add(t: Trial, rows: int, width: int) -> None:
    x, bias = t.random(1, rows, width), t.random(width)
    t.expect(t.call(x, bias), x + bias)
    t.expect(t.gpu(x), x + bias)


@check(INFERENCE, "bias_gelu_{}", ROWS)
def bias_gelu(t: Trial, rows: int, width: int) -> None:
    x, bias = t.random(1, rows, width), t.random(width)
    t.expect(t.call(x, bias), gelu(x + bias))


@check(INFERENCE, "bias_relu_{}", ROWS)
def bias_relu(t: Trial, rows: int, width: int) -> None:
    x, bias = t.random(1, rows, width), t.random(width)
    t.expect(t.call(x, bias), (x + bias).relu())


@check(INFERENCE, "bias_residual_{}", Shapes(ROWS.quick, draw=ROWS.draw))
def bias_residual(t: Trial, rows: int, width: int) -> None:
    x, residual, bias = t.random(1, rows, width), t.random(1, rows, width), t.random(width)
    t.expect(t.call(x, residual, bias), x + residual + bias)
    t.expect(t.call(x, residual, NONE), x + residual)


@check(INFERENCE, "gated_activation", ROWS)
def gated_activation(t: Trial, rows: int, width: int) -> None:
    x, bias = t.random(1, rows, width), t.random(width)
    for activation in (GATED_GELU, GATED_SILU):
        t.expect(t.call(x, bias, activation), activated(x + bias, activation))


@check(INFERENCE, "residual_add_bias_{}", ROWS)
def residual_add_bias(t: Trial, rows: int, width: int) -> None:
    hidden, attention = t.random(1, rows, width), t.random(1, rows, width)
    attention_bias, bias = t.random(width), t.random(width)
    for ranks, sequential, add_bias, pre_norm in (
        (2, True, True, True),
        (1, True, True, False),
        (2, False, True, True),
        (1, False, False, True),
    ):
        residual = t.random(1, rows, width)
        if not sequential:
            expected = hidden + attention + (residual + bias + attention_bias * add_bias) / ranks
        elif pre_norm:
            expected = hidden + (residual + attention + bias + attention_bias) / ranks
        else:
            expected = hidden + residual + bias
        t.expect(
            t.call(hidden, residual, attention, attention_bias, bias, ranks, sequential, add_bias, pre_norm), expected
        )
        t.expect(t.gpu(residual), expected)


@check(INFERENCE, "_vector_add", ROWS)
def vector_add(t: Trial, rows: int, width: int) -> None:
    a, b = t.random(1, rows, width), t.random(1, rows, width)
    t.expect(t.call(a, b, 0.25), 0.25 * a + b)


@check(INFERENCE, "moe_res_matmul", ROWS)
def moe_res_matmul(t: Trial, rows: int, width: int) -> None:
    residual, output, factors = t.random(1, rows, width), t.random(1, rows, width), t.random(2, width)
    t.expect(t.call(residual, factors, output), residual * factors[0] + output * factors[1])


@check(CORE, "bias_activation", ROWS)
def core_bias_activation(t: Trial, rows: int, width: int) -> None:
    for code, activation in ((0, gelu), (1, F.relu), (2, F.silu), (6, torch.clone), (7, F.gelu)):
        x, bias = t.random(rows, width), t.random(width)
        t.call(x, None if code == 2 else bias, code)
        t.expect(t.gpu(x), activation(x if code == 2 else x + bias))


@check(CORE, "gated_activation", ROWS)
def core_gated_activation(t: Trial, rows: int, width: int) -> None:
    x, bias = t.random(rows, width), t.random(width)
    for code, activation in ((3, gelu), (4, F.relu), (5, F.silu), (8, F.gelu)):
        output, values = t.unwritten(rows, width // 2), x if code == 5 else x + bias
        t.call(output, x, None if code == 5 else bias, code)
        t.expect(t.gpu(output), activation(values[:, ::2]) * values[:, 1::2])
