"""The fused route's kernels: one token, or a prompt, through two decoder layers."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...models.stack import (
    HEAD_ALIGNMENT,
    Activation,
    Angles,
    CacheGroup,
    Frequencies,
    Layer,
    Linear,
    Matrix,
    Norm,
    Stack,
)
from ...ops import FUSED
from ..registry import Shapes, check
from ..trial import ALLOWED_EPSILONS, Trial

ACTIVATIONS = {
    Activation.NONE: lambda x: x,
    Activation.RELU: F.relu,
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
    Activation.SILU: F.silu,
}
# A style has these features. Without the first two, it has layer norms, biases and no gate.
STYLES = {
    "gpt2": "inputs-first GELU_TANH final-norm",
    "gpt2 padded": "inputs-first GELU padding",
    "relu": "RELU padding",
    "llama": "rms gated frequencies SILU final-norm",
    "qwen": "rms gated rotary SILU biases head-norms padding",
    "mistral": "rms gated rotary SILU window padding",
}
PROMPT_STYLES = ("gpt2", "gpt2 padded", "llama", "qwen")
LAYERS = 2
BY_TORCH = " with torch's products"
# Width, inner width, heads, key heads, head size, batch, past tokens, style, and new tokens if not 1.
SHAPES = Shapes(
    quick=[
        *((64, 136, 4, 2, 16, batch, 9, style) for style in STYLES for batch in (1, 3)),
        *((50, 37, 2, 1, 6, 2, 5, style) for style in ("gpt2", "qwen")),  # no 16-byte load fits
        *((1032, 2312, 2, 2, 64, 1, 150, style) for style in ("gpt2", "llama")),
        (32, 32, 3, 1, 100, 5, 70, "qwen"),
        (32, 32, 2, 1, 256, 1, 200, "mistral"),
        (32, 32, 2, 2, 64, 2, 700, "gpt2 padded"),  # split over blocks
        (32, 32, 14, 2, 128, 4, 400, "qwen"),  # and heads share their reads of the keys
        *((72, 1100, 4, 2, 16, 7, 9, style + BY_TORCH) for style in ("gpt2", "qwen")),
        *((64, 136, 4, 2, 16, batch, past, style, 5) for style in PROMPT_STYLES for batch, past in ((1, 0), (3, 4))),
        (50, 37, 9, 3, 6, 2, 0, "qwen", 3),
        (2056, 40, 2, 2, 8, 1, 0, "gpt2", 3),  # more than a block norms at once
    ],
    sweep=[
        *((32, 32, 2, 1, size, 2, 20, "qwen") for size in (2, 4, 8, 10, 24, 32, 40, 80, 96, 128, 160, 192, 254)),
        *((32, 32, 1, 1, 64, 1, past, "llama") for past in (1, 127, 128, 129, 640, 641, 4096, 4097, 9000)),
        *((32, 32, 4 * group, 4, 256, 3, 330, "llama") for group in (2, 3, 4, 5, 8)),
        *(
            (32, inner, 2, 2, 16, batch, 3, style)
            for inner in (8, 512, 520, 4096, 4104, 9000)
            for batch in (1, 4)
            for style in ("gpt2", "llama")
        ),
        *((width, 32, 2, 2, 16, 2, 3, style) for width in (8, 12, 1024, 2052, 4104) for style in ("gpt2", "relu")),
        *((32, 32, 2, 1, size, 2, 3, "qwen", 40) for size in (2, 8, 10, 24, 48, 64, 80, 100, 256)),
    ],
    draw=lambda random: (
        random.choice((8, 8, 1)) * random.randint(8, 40),
        random.choice((8, 8, 1)) * random.randint(8, 80),
        *random.choice(((1, 1), (4, 4), (6, 2), (7, 1))),
        2 * random.randint(1, 64),
        random.randint(1, 9),
        random.randint(1, 400),
        random.choice(list(STYLES)),
    ),
)


def random_layer(t: Trial, width: int, inner: int, heads: int, key_heads: int, size: int, features: list[str]) -> Layer:
    def norm(length: int, centred: bool = "rms" not in features) -> Norm:
        return Norm(
            t.random(length, scale=0.2, mean=1), t.random(length, scale=0.2) if centred else None, 1e-3, centred
        )

    def matrices(inputs: int, *outputs: int) -> list[Matrix]:
        has_bias = "rms" not in features or "biases" in features
        if "inputs-first" in features:
            return [Matrix(t.random(inputs, sum(outputs), scale=inputs**-0.5).t(), t.random(sum(outputs)))]
        return [Matrix(t.random(n, inputs, scale=inputs**-0.5), t.random(n) if has_bias else None) for n in outputs]

    activation, gated = next(kind for kind in Activation if kind.name in features), "gated" in features
    return Layer(
        Linear(matrices(width, heads * size, key_heads * size, key_heads * size), norm(width)),
        Linear(matrices(heads * size, width)),
        Linear(matrices(width, *[inner] * (1 + gated)), norm(width), activation, gated),
        Linear(matrices(inner, width)),
        size,
        size**-0.5,
        query_norm=norm(size) if "head-norms" in features else None,
        key_norm=norm(size) if "head-norms" in features else None,
    )


def random_rotary(t: Trial, batch: int, tokens: int, size: int, features: list[str]) -> tuple[list[Tensor], Any]:
    """The cosines and sines, and what the kernels get."""
    if "frequencies" in features:
        frequencies, positions = (
            1e4 ** torch.linspace(0, -1, size // 2),
            t.integers(0, 10**5, batch, tokens, dtype=torch.int64),
        )
        angles = (positions[..., None] * frequencies.repeat(2)).double()
        return [1.1 * angles.cos(), 1.1 * angles.sin()], Frequencies(t.gpu(frequencies), 1.1, t.gpu(positions))
    tables = [t.random(batch, tokens, size, scale=0.7) for _ in range(2)] if "rotary" in features else []
    return tables, Angles(*t.gpu(tables)) if tables else None


def on_gpu(t: Trial, value: Any) -> Any:
    if isinstance(value, (Layer, Linear, Matrix, Norm)):
        return dataclasses.replace(value, **{name: on_gpu(t, field) for name, field in vars(value).items()})
    return [on_gpu(t, item) for item in value] if isinstance(value, list) else t.gpu(value)


def normed(norm: Norm | None, x: Tensor) -> Tensor:
    if not norm:
        return x
    x = x - x.mean(-1, keepdim=True) * norm.centred
    return x * (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt() * norm.gain + (
        0 if norm.shift is None else norm.shift
    )


def product(linear: Linear, x: Tensor) -> Tensor:
    parts = [F.linear(normed(linear.norm, x), part.weight, part.bias) for part in linear.parts]
    activate = ACTIVATIONS[linear.activation]
    return activate(parts[0]) * parts[1] if linear.gated else activate(torch.cat(parts, -1))


def rotated(heads: Tensor, rotary: list[Tensor]) -> Tensor:
    first, second = heads.chunk(2, -1)
    return heads * rotary[0][:, None] + torch.cat([-second, first], -1) * rotary[1][:, None] if rotary else heads


@check(FUSED, "step", SHAPES)
def new_tokens(
    t: Trial,
    width: int,
    inner: int,
    heads: int,
    key_heads: int,
    size: int,
    batch: int,
    past: int,
    style: str,
    tokens: int = 1,
) -> None:
    features, by_torch = STYLES[style.removesuffix(BY_TORCH)].split(), style.endswith(BY_TORCH) or tokens > 1
    layers = [random_layer(t, width, inner, heads, key_heads, size, features) for _ in range(LAYERS)]
    if "window" in features:
        layers[0] = dataclasses.replace(layers[0], window=past * 7 // 8 + 1)
    rotary, given_rotary = random_rotary(t, batch, tokens, size, features)
    final_norm = layers[0].up.norm if "final-norm" in features else None
    visible = t.integers(0, 4, batch, past + tokens, dtype=torch.int64 if batch % 2 else torch.bool)
    visible[:, max(past - 1, 0)] = True  # every new token sees a key
    mask = visible if "padding" in features else None
    # The slots around the text are NaN, so that a stray read or write shows.
    begin, end = 2, 2 + past
    new = slice(end, end + tokens)
    held = t.unwritten(2 * LAYERS, batch, key_heads, end + tokens + 1, size + -size % HEAD_ALIGNMENT)
    held[..., begin:end, :] = 0
    held[..., begin:end, :size] = t.random(2 * LAYERS, batch, key_heads, past, size)
    hidden = t.random(batch, tokens, width, mean=0.5)

    twins = on_gpu(t, layers)
    stack = Stack(t.module, twins, on_gpu(t, final_norm))
    stack.largest_own_batch = 0 if by_torch else batch

    def step(given: Tensor, every_layer: bool) -> Tensor:
        def weights_of(layer: int, index: int) -> list[Tensor]:
            return [part.weight for part in twins[layer].linears[index].parts]

        cache = [CacheGroup(t.gpu(held), begin, end)]
        return stack.step(t.gpu(given), cache, past, weights_of, given_rotary, t.gpu(mask), every_layer)

    last, states = step(hidden, False), step(hidden.float(), True)
    written = t.gpu(held).cpu()
    held[..., new, :] = written[..., new, :]
    t.holds(written.double().nan_to_num(7).equal(held.nan_to_num(7)), "it writes no other slot")
    t.holds(not written[..., new, size:].any(), "it pads the new slots with zeros")
    # Our kernels round nothing but the cache, so given that, they are held to fp32 whatever the weights are.
    slack = 3 if by_torch else ALLOWED_EPSILONS["fp32"] * torch.finfo(torch.float32).eps / t.tolerance
    for index, layer in enumerate(layers):
        qkv = product(layer.qkv, hidden).view(batch, tokens, -1, size).transpose(1, 2)
        query, key, value = qkv.split([heads, key_heads, key_heads], 1)
        t.expect(written[2 * index, ..., new, :size], rotated(normed(layer.key_norm, key), rotary), max(slack, 1))
        t.expect(written[2 * index + 1, ..., new, :size], value, max(slack, 1))
        cached = held[2 * index : 2 * index + 2, ..., begin : new.stop, :size]
        keys, values = cached.repeat_interleave(heads // key_heads, 2)
        scores = rotated(normed(layer.query_norm, query), rotary) @ keys.mT * layer.scale
        scores[..., : -layer.window or 0] = -math.inf
        scores.masked_fill_(torch.ones(tokens, past + tokens, dtype=torch.bool).triu(past + 1), -math.inf)
        if mask is not None:
            scores.masked_fill_(mask[:, None, None] == 0, -math.inf)
        hidden = hidden + product(layer.projection, (scores.softmax(-1) @ values).transpose(1, 2).flatten(2))
        hidden = hidden + product(layer.down, product(layer.up, hidden))
        hidden = normed(final_norm, hidden) if index == LAYERS - 1 else hidden
        t.expect(states[index], hidden.float(), slack)
    t.expect(last[0], hidden, max(slack, 1))
