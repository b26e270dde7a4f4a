"""The BERT layer of the `transformer` and `stochastic_transformer` ops, forward and backward."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.nn.functional as F

from ..registry import Shapes, check
from ..trial import Trial
from .rowwise import gelu

EPSILON, BATCH = 1e-5, 2
DTYPES = ("fp32", "fp16")
STYLES = ("pre-norm", "post-norm", "checkpoints", "invertible", "narrow", "wide")
LAYERS = Shapes(
    quick=[(16, 256, 4, "pre-norm"), (32, 160, 5, "post-norm")],
    sweep=[(16, 256, 4, style) for style in STYLES]
    + [(tokens, 256, 2, "pre-norm") for tokens in (48, 64, 80, 128, 144, 256, 272, 384, 528)]
    + [
        (16, width, heads, "post-norm")
        for width, heads in ((32, 2), (64, 2), (96, 3), (128, 2), (160, 5), (320, 5), (384, 6), (768, 12), (1024, 16))
    ],
)
WHOLE_LAYER = 8  # slack: a dozen kernels in a row, some of which compute in fp16
_layer_ids = itertools.count()


def _reference(
    x: torch.Tensor, mask: torch.Tensor, weights: list[torch.Tensor], heads: int, pre_norm: bool
) -> torch.Tensor:
    qkv, out, inner_norm, up, down, outer_norm = (weights[i : i + 2] for i in range(0, 12, 2))

    def norm(values: torch.Tensor, parameters: list[torch.Tensor]) -> torch.Tensor:
        return F.layer_norm(values, values.shape[-1:], *parameters, EPSILON)

    query, key, value = (
        F.linear(norm(x, outer_norm) if pre_norm else x, *qkv).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    )
    context = (query @ key.mT / key.shape[-1] ** 0.5 + mask).softmax(-1) @ value
    attended = x + F.linear(context.transpose(1, 2).flatten(2), *out)
    normed = norm(attended, inner_norm)
    fed = F.linear(gelu(F.linear(normed, *up)), *down)
    return attended + fed if pre_norm else norm(normed + fed, outer_norm)


class Layer:
    def __init__(self, t: Trial, tokens: int, width: int, heads: int, style: str, dropout: float = 0.0) -> None:
        self.t, self.heads, self.id = t, heads, next(_layer_ids)
        self.pre_norm, self.invertible, self.checkpoints = (
            style != "post-norm",
            style == "invertible",
            style == "checkpoints",
        )
        self.flags = (self.checkpoints, self.invertible, self.checkpoints)
        self.x, self.mask = t.random(BATCH, tokens, width), (t.random(BATCH, 1, 1, tokens) > 1).double() * -10000
        self.weights, inner = [], {"narrow": width + 8, "wide": 6 * width}.get(style, 4 * width)
        for outputs, inputs in (
            (3 * width, width),
            (width, width),
            (width, 0),
            (inner, width),
            (width, inner),
            (width, 0),
        ):
            weight = t.random(outputs, inputs, scale=inputs**-0.5) if inputs else t.random(outputs, mean=1, scale=0.1)
            self.weights += [weight, t.random(outputs, scale=0.1)]
        sizes = (self.id, BATCH, width, heads, inner, dropout, dropout, EPSILON, 7)
        stochastic = t.module.__name__.startswith("stochastic")
        t.call(
            *sizes, self.pre_norm, False, *self.flags, stochastic, function=f"create_transformer_layer_{t.dtype_name}"
        )

    def forward(self) -> Any:
        arguments = (self.id, self.x, self.mask, *self.weights, True, self.pre_norm, *self.flags)
        return self.t.call(*arguments, function=f"forward_{self.t.dtype_name}")

    def backward(self, gradient: torch.Tensor, saved: list[torch.Tensor]) -> Any:
        """Hands the forward pass's tensors back as DeepSpeedTransformerFunction does."""
        output, normed, qkv, scores, dropped, context, attended, up_input, gelu_input, down_input, *statistics = saved
        first = [
            normed if self.invertible else output,
            normed,
            qkv,
            scores,
            scores if self.checkpoints else dropped,
            context,
        ]
        second = [
            up_input if self.invertible else attended,
            up_input,
            down_input if self.checkpoints else gelu_input,
            down_input,
        ]
        inputs = [normed if self.invertible else self.x, self.mask, *self.weights]
        return self.t.call(
            self.id, gradient, *first, *second, *statistics, *inputs, function=f"backward_{self.t.dtype_name}"
        )


def forward_and_backward(t: Trial, tokens: int, width: int, heads: int, style: str) -> None:
    layer, gradient = Layer(t, tokens, width, heads, style), t.random(BATCH, tokens, width)
    x, *weights = inputs = [tensor.clone().requires_grad_() for tensor in (layer.x, *layer.weights)]
    expected = _reference(x, layer.mask, weights, heads, layer.pre_norm)
    saved = layer.forward()
    t.expect(saved[0].detach(), expected.detach(), WHOLE_LAYER)
    for actual, wanted in zip(layer.backward(gradient, saved), torch.autograd.grad(expected, inputs, gradient)):
        t.expect(actual.detach(), wanted, WHOLE_LAYER)


def dropout_keeps_its_share(t: Trial) -> None:
    saved = Layer(t, 16, 256, 4, "pre-norm", dropout=0.25).forward()
    for kept in saved[10:13]:
        t.holds(abs(kept.float().mean().item() - 0.75) < 0.04, "three quarters are kept")
    scores, kept = (saved[index].detach().cpu().double().flatten() for index in (3, 10))
    t.expect(saved[4].detach().flatten(), scores * kept / 0.75)


def mean_is_kept(t: Trial) -> None:
    layer = Layer(t, 16, 256, 4, "pre-norm")
    t.expect(layer.forward()[-1].detach(), layer.x.mean(-1).flatten(), WHOLE_LAYER)


def shape_that_no_kernel_serves(t: Trial) -> None:
    with t.raises("multiple of 32"):
        Layer(t, 16, 48, 2, "pre-norm").forward()


for _op in ("transformer", "stochastic_transformer"):
    check(_op, "backward_{}", LAYERS, DTYPES)(forward_and_backward)
    check(_op, "forward_{}", dtypes=DTYPES)(dropout_keeps_its_share)
    check(_op, "forward_{}", dtypes=DTYPES)(shape_that_no_kernel_serves)
    check(_op, "create_transformer_layer_{}", dtypes=DTYPES)(mean_is_kept)
