"""The fused route's kernels: one token, a few, or a prompt, through two decoder layers."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from ...models.fused import reference
from ...models.fused.decoder import Context, Decoder, Inputs
from ...models.fused.spec import (
    Activation,
    AddNorm,
    Angles,
    Attention,
    CacheGroup,
    Ends,
    Frequencies,
    Layer,
    Linear,
    Matrix,
    Norm,
    Rope,
    branches_of,
)
from ...ops import FUSED
from ..registry import Shapes, check
from ..trial import ALLOWED_EPSILONS, Trial

# A style has these features. Without the first two, it has layer norms, biases and no gate.
STYLES = {
    "gpt2": "inputs-first GELU_TANH final-norm",
    "gpt2 padded": "inputs-first GELU padding",
    "relu": "RELU padding",
    "llama": "rms gated frequencies SILU final-norm",
    "qwen": "rms gated rotary SILU biases head-norms padding",
    "mistral": "rms gated rotary SILU window padding",
    "phi": "rms gated rotary partial SILU",
    "gemma": "rms gated frequencies two-ropes GELU_TANH head-norms post-norms soft-cap padding final-norm",
}
PROMPT_STYLES = ("gpt2", "gpt2 padded", "llama", "qwen", "phi", "gemma")
BY_TORCH, AS_PROMPT = " with torch's matmuls", " as a prompt"
# Width, inner width, heads, KV heads, head size, batch, past tokens, style, and new tokens if not 1.
SHAPES = Shapes(
    quick=[
        *((64, 136, 4, 2, 16, batch, 9, style) for style in STYLES for batch in (1, 3)),
        *((50, 37, 2, 1, 6, 2, 5, style) for style in ("gpt2", "qwen", "gemma")),  # no 16-byte load fits
        *((1032, 2312, 2, 2, 64, 1, 150, style) for style in ("gpt2", "llama")),
        (32, 32, 3, 1, 100, 5, 70, "qwen"),
        (32, 32, 2, 1, 256, 1, 200, "mistral"),
        (32, 32, 2, 2, 64, 2, 700, "gpt2 padded"),  # split over blocks
        *((32, 32, 14, 2, 128, 4, 400, style) for style in ("qwen", "gemma")),  # and heads share their reads
        *((72, 1100, 4, 2, 16, 7, 9, style + BY_TORCH) for style in ("gpt2", "qwen", "gemma")),
        *(
            (64, 136, 4, 2, 16, batch, past, style + AS_PROMPT, 5)
            for style in PROMPT_STYLES
            for batch, past in ((1, 0), (3, 4))
        ),
        (50, 37, 9, 3, 6, 2, 0, "qwen" + AS_PROMPT, 3),
        (4104, 40, 2, 2, 8, 1, 0, "gpt2" + AS_PROMPT, 3),  # more than a block norms at once
        *((64, 136, 4, 2, 16, 2, 4, style, 3) for style in PROMPT_STYLES),  # a short step
        (50, 37, 6, 2, 6, 1, 638, "qwen", 8),
        (72, 136, 14, 2, 128, 2, 318, "gemma" + BY_TORCH, 4),
        (520, 264, 2, 2, 16, 6, 3, "gpt2"),  # the inputs are split over blocks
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
        *(
            (32, 32, 2, 1, size, 2, 3, "qwen" + way, 20)
            for size in (2, 8, 10, 24, 48, 64, 80, 100, 256)
            for way in ("", AS_PROMPT)
        ),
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


def random_layer(t: Trial, width: int, inner: int, attention: Attention, features: list[str]) -> Layer:
    has_post_norms, gated, size = "post-norms" in features, "gated" in features, attention.head_size

    def norm(length: int) -> Norm:
        centred, offset = "rms" not in features, float(has_post_norms)
        shift = t.random(length, scale=0.2) if centred else None
        return Norm(t.random(length, scale=0.2, mean=1 - offset), shift, 1e-3, centred, offset)

    def matrices(inputs: int, *outputs: int) -> list[Matrix]:
        has_bias = "rms" not in features or "biases" in features
        if "inputs-first" in features:
            return [Matrix(t.random(inputs, sum(outputs), scale=inputs**-0.5).t(), t.random(sum(outputs)))]
        return [Matrix(t.random(n, inputs, scale=inputs**-0.5), t.random(n) if has_bias else None) for n in outputs]

    def back_to_the_stream(inputs: int) -> Layer:
        linear = Linear(matrices(inputs, width), adds_to_residual=not has_post_norms)
        return [linear, AddNorm(norm(width))] if has_post_norms else [linear]

    if "head-norms" in features:
        attention = dataclasses.replace(attention, query_norm=norm(size), key_norm=norm(size))
    activation = next(kind for kind in Activation if kind.name in features)
    return [
        Linear(matrices(width, attention.heads * size, *[attention.kv_heads * size] * 2), norm(width)),
        attention,
        *back_to_the_stream(attention.heads * size),
        Linear(matrices(width, *[inner] * (1 + gated)), norm(width), activation, gated),
        *back_to_the_stream(inner),
    ]


def random_ropes(t: Trial, batch: int, tokens: int, size: int, features: list[str]) -> list[Rope]:
    if "frequencies" in features:
        positions = t.integers(0, 10**5, batch, tokens, dtype=torch.int64)
        bases = (1e4, 1e2) if "two-ropes" in features else (1e4,)
        return [Frequencies(base ** torch.linspace(0, -1, size // 2), 1.1, positions) for base in bases]
    rotated = max(2, size * 3 // 8 * 2) if "partial" in features else size
    return [Angles(*(t.random(batch, tokens, rotated, scale=0.7) for _ in range(2)))] if "rotary" in features else []


def on_gpu(t: Trial, value: Any) -> Any:
    if isinstance(value, (Linear, Attention, AddNorm, Matrix, Norm, Ends)):
        return dataclasses.replace(value, **{name: on_gpu(t, field) for name, field in vars(value).items()})
    if isinstance(value, (Angles, Frequencies)):
        return type(value)(*t.gpu(list(value)))
    return [on_gpu(t, item) for item in value] if isinstance(value, list) else t.gpu(value)


@check(FUSED, "step", SHAPES)
def new_tokens(
    t: Trial,
    width: int,
    inner: int,
    heads: int,
    kv_heads: int,
    size: int,
    batch: int,
    past: int,
    style: str,
    tokens: int = 1,
) -> None:
    features = STYLES[style.removesuffix(BY_TORCH).removesuffix(AS_PROMPT)].split()
    by_torch = style.endswith((BY_TORCH, AS_PROMPT))
    plain = Attention(heads, kv_heads, size, size**-0.5, soft_cap=2.0 * ("soft-cap" in features))
    first = dataclasses.replace(
        plain, window=past * 7 // 8 + 1 if "window" in features else 0, rope=int("two-ropes" in features)
    )
    layers = [random_layer(t, width, inner, attention, features) for attention in (first, plain)]
    ropes = random_ropes(t, batch, tokens, size, features)
    norms = (step.norm for step in layers[0] if isinstance(step, Linear))
    final_norm = next(norms) if "final-norm" in features else None
    decoder = Decoder(t.module, on_gpu(t, layers), on_gpu(t, final_norm))
    decoder.largest_gemv_batch = 0 if by_torch else batch * tokens
    decoder.most_step_tokens = 1 if style.endswith(AS_PROMPT) else tokens

    visible = t.integers(0, 4, batch, past + tokens, dtype=torch.int64 if batch % 2 else torch.bool)
    visible[:, max(past - 1, 0)] = True  # every new token sees a key
    mask = visible if "padding" in features else None
    # The slots around the sequence are NaN, so that a stray read or write shows.
    begin, end = 2, 2 + past
    new = slice(end, end + tokens)
    held = t.unwritten(2 * len(layers), batch, kv_heads, end + tokens + 1, decoder.padded_head_size)
    held[..., begin:end, :] = 0
    held[..., begin:end, :size] = t.random(2 * len(layers), batch, kv_heads, past, size)
    hidden = t.random(batch, tokens, width, mean=0.5)

    def run(given: Tensor, every_layer: bool) -> list[Tensor]:
        context = Context([CacheGroup(t.gpu(held), begin, end)], past, on_gpu(t, ropes), t.gpu(mask))
        return decoder.run(Inputs(t.gpu(given), context), every_layer)

    (last,), states = run(hidden, False), run(hidden.float(), True)
    written = t.gpu(held).cpu()
    held[..., new, :] = written[..., new, :]
    t.holds(written.double().nan_to_num(7).equal(held.nan_to_num(7)), "it writes no other slot")
    t.holds(not written[..., new, size:].any(), "it pads the new slots with zeros")
    # Our kernels round nothing but the cache, so given that, they are held to fp32 whatever the weights are.
    slack = 3 if by_torch else ALLOWED_EPSILONS["fp32"] * torch.finfo(torch.float32).eps / t.tolerance

    def attend(layer: int, step: Attention, qkv: Tensor) -> Tensor:
        queries, keys, values = reference.heads_of(step, qkv, reference.angles_of(ropes[step.rope]) if ropes else None)
        t.expect(written[2 * layer, ..., new, :size], keys, max(slack, 1))
        t.expect(written[2 * layer + 1, ..., new, :size], values, max(slack, 1))
        all_keys, all_values = held[2 * layer : 2 * layer + 2, ..., begin : new.stop, :size]
        return reference.attended(step, queries, all_keys, all_values, mask)

    for index, layer in enumerate(layers):
        for branch in branches_of(layer):
            hidden = hidden + reference.branch_result(branch, hidden, functools.partial(attend, index))
        hidden = reference.normed(final_norm, hidden) if layer is layers[-1] else hidden
        t.expect(states[index], hidden.float(), slack)
    t.expect(last, hidden, max(slack, 1))
