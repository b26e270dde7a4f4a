from __future__ import annotations

import torch
import torch.nn.functional as F

from ...ops import CORE, INFERENCE
from ..registry import Shapes, check
from ..trial import Trial

EPSILON = 1e-5
# Stock's launches change at 128, at each power of two, at each 4096, and end at 16384. Ours also change at 6144.
_WIDE = [edge + step for edge in (2048, 4096, 6144, 8192, 12288, 16384) for step in (-8, 0, 8)]
ROWS = Shapes(
    quick=[(3, width) for width in (8, 72, 100, 136, 256, 512, 768, 1024, 4096, 16392)] + [(37, 64)],
    sweep=[(3, width) for width in (*range(8, 1025, 8), *range(1536, 16384, 512), *_WIDE, 1, 2, 129, 1001, 40000)]
    + [(rows, width) for rows in (0, 1, 17, 33, 257) for width in (8, 32, 128, 136)],
    draw=lambda random: (random.randint(1, 40), random.randint(1, 700) * random.choice((1, 8))),
)


def layer_norm_of(values: torch.Tensor, gamma: torch.Tensor, beta: torch.Tensor) -> torch.Tensor:
    return F.layer_norm(values, values.shape[-1:], gamma, beta, EPSILON)


def rms_norm_of(values: torch.Tensor, gamma: torch.Tensor) -> torch.Tensor:
    return values * torch.rsqrt(values.square().mean(-1, keepdim=True) + EPSILON) * gamma


def _inputs(t: Trial, *shape: int) -> tuple[torch.Tensor, ...]:
    """Values, a residual, gamma and beta. The mean is not 0, so that a lost sum shows."""
    return t.random(*shape, mean=0.5), t.random(*shape), t.random(shape[-1], mean=1, scale=0.3), t.random(shape[-1])


@check(INFERENCE, "layer_norm", ROWS)
def layer_norm(t: Trial, rows: int, width: int) -> None:
    x, _, gamma, beta = _inputs(t, 1, rows, width)
    t.expect(t.call(x, gamma, beta, EPSILON), layer_norm_of(x, gamma, beta))


@check(INFERENCE, "layer_norm", Shapes([(64,), (768,)]))
def layer_norm_of_a_view(t: Trial, width: int) -> None:
    x, _, gamma, beta = _inputs(t, 3, 2, width + 1)
    view = t.gpu(x).transpose(0, 1)[..., 1:]
    actual = t.call(view, t.gpu(gamma)[1:], t.gpu(beta)[1:], EPSILON)
    t.expect(actual, layer_norm_of(x.transpose(0, 1)[..., 1:], gamma[1:], beta[1:]))


@check(INFERENCE, "_layer_norm_residual", ROWS)
def layer_norm_residual(t: Trial, rows: int, width: int) -> None:
    (x, residual, gamma, beta), bias = _inputs(t, 1, rows, width), t.random(width)
    t.expect(t.call(x, bias, residual, gamma, beta, EPSILON), layer_norm_of(x + bias + residual, gamma, beta))


@check(INFERENCE, "layer_norm_residual_store_pre_ln_res", ROWS)
def layer_norm_residual_and_sum(t: Trial, rows: int, width: int) -> None:
    (x, residual, gamma, beta), bias = _inputs(t, 1, rows, width), t.random(width)
    normed, total = t.call(x, bias, residual, gamma, beta, EPSILON)
    t.expect(total, x + bias + residual)
    t.expect(normed, layer_norm_of(x + bias + residual, gamma, beta))


@check(INFERENCE, "rms_norm", ROWS)
def rms_norm(t: Trial, rows: int, width: int) -> None:
    x, _, gamma, _ = _inputs(t, 1, rows, width)
    t.expect(t.call(x, gamma, EPSILON), rms_norm_of(x, gamma))


@check(INFERENCE, "rms_norm", Shapes([(1024,)]))
def rms_norm_rounds_twice_at_most(t: Trial, width: int) -> None:
    """With activations near fp16's limit, a scale kept in fp16 is subnormal."""
    x, gamma = t.random(1, 64, width, mean=58000, scale=500), t.rounded(torch.ones(width))
    t.expect(t.call(x, gamma, EPSILON), rms_norm_of(x, gamma), slack=1 / 8)


@check(INFERENCE, "pre_rms_norm", ROWS)
def pre_rms_norm(t: Trial, rows: int, width: int) -> None:
    x, residual, gamma, _ = _inputs(t, 1, rows, width)
    normed, total = t.call(x, residual, gamma, EPSILON)
    t.expect(total, x + residual)
    t.expect(normed, rms_norm_of(x + residual, gamma))


@check(CORE, "layer_norm", ROWS)
def core_layer_norm(t: Trial, rows: int, width: int) -> None:
    (x, _, gamma, beta), normed = _inputs(t, rows, width), t.unwritten(rows, width)
    t.call(normed, x, gamma, beta, EPSILON)
    t.expect(t.gpu(normed), layer_norm_of(x, gamma, beta))


@check(CORE, "post_layer_norm", ROWS)
def core_post_layer_norm(t: Trial, rows: int, width: int) -> None:
    (x, residual, gamma, beta), normed = _inputs(t, rows, width), t.unwritten(rows, width)
    t.call(normed, x, residual, gamma, beta, EPSILON)
    t.expect(t.gpu(normed), layer_norm_of(x + residual, gamma, beta))


@check(CORE, "pre_layer_norm", ROWS)
def core_pre_layer_norm(t: Trial, rows: int, width: int) -> None:
    """In place, as the inference engine calls it."""
    x, residual, gamma, beta = _inputs(t, rows, width)
    t.call(residual, x, x, residual, gamma, beta, EPSILON)
    t.expect(t.gpu(residual), x + residual)
    t.expect(t.gpu(x), layer_norm_of(x + residual, gamma, beta))


@check(CORE, "rms_norm", ROWS)
def core_rms_norm(t: Trial, rows: int, width: int) -> None:
    (x, _, gamma, _), normed = _inputs(t, rows, width), t.unwritten(rows, width)
    t.call(normed, x, gamma, EPSILON)
    t.expect(t.gpu(normed), rms_norm_of(x, gamma))


@check(CORE, "rms_pre_norm", ROWS)
def core_rms_pre_norm(t: Trial, rows: int, width: int) -> None:
    x, residual, gamma, _ = _inputs(t, rows, width)
    normed, total = t.unwritten(rows, width), t.unwritten(rows, width)
    t.call(normed, total, x, residual, gamma, EPSILON)
    t.expect(t.gpu(total), x + residual)
    t.expect(t.gpu(normed), rms_norm_of(x + residual, gamma))
