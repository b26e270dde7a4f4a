"""Attention with its KV cache, and rotary embedding."""

from __future__ import annotations

from typing import Any

import torch

from ...ops import INFERENCE
from ..registry import Shapes, check
from ..trial import NONE, Trial
from .softmax import hidden_keys, padding_mask

THETA = 10000.0
STYLES = ("plain", "padding", "alibi", "local", "grouped", "rotate half", "rotate pairs", "rotate part")
HEADS = Shapes(
    quick=[(4, 64, 5, style) for style in STYLES]
    + [(2, 8, 520, style) for style in ("plain", "local", "grouped")]  # in parts
    + [
        (2, 256, 170, "padding"),
        (3, 5, 4, "alibi"),
        (2, 256, 3, "rotate half"),
        (2, 80, 3, "rotate half"),
        (16, 64, 9, "plain"),
        # These and the next case have the shapes of reports against AOTriton: see docs/support.md.
        (4, 128, 7, "padding"),
        (1, 80, 256, "plain"),
    ],
    sweep=[(2, size, 3, style) for size in range(32, 257, 8) for style in ("plain", "rotate half", "rotate pairs")]
    + [(2, 32, tokens, "padding") for tokens in (2, 7, 8, 9, 17, 33)]
    + [(2, 8, 1030, style) for style in ("padding", "local", "alibi")]
    + [(96, 128, 2, "plain"), (25, 64, 3, "plain"), (3, 20, 4, "rotate half")],
    draw=lambda random: (
        2 * random.randint(1, 4),
        8 * random.randint(1, 32),
        random.randint(2, 20),
        random.choice(STYLES),
    ),
)
SCORES_THEN_VALUES = 2  # slack: the scores are rounded before the softmax, and again after it


def rotated(heads: torch.Tensor, size: int, by_half: bool, first: int = 0) -> torch.Tensor:
    """Of [..., tokens, head size]."""
    frequencies = THETA ** -(torch.arange(0, size, 2, dtype=torch.float64) / size)
    angles = torch.arange(first, first + heads.shape[-2])[:, None] * frequencies
    a, b = (slice(0, size // 2), slice(size // 2, size)) if by_half else (slice(0, size, 2), slice(1, size, 2))
    result = heads.clone()
    result[..., a] = heads[..., a] * angles.cos() - heads[..., b] * angles.sin()
    result[..., b] = heads[..., b] * angles.cos() + heads[..., a] * angles.sin()
    return result


class Layer:
    """Calls softmax_context token by token, and checks each step against attention over the whole text."""

    def __init__(self, t: Trial, heads: int, head_size: int, style: str = "plain", index: int = 0, of: int = 1) -> None:
        self.t, self.heads, self.head_size, self.style, self.index, self.of = t, heads, head_size, style, index, of
        self.kv_heads = heads // 2 if style == "grouped" else heads
        self.rotary = {"rotate half": head_size, "rotate pairs": head_size, "rotate part": head_size // 4}.get(style, 0)
        self.window = 4 if style == "local" else 0
        self.history = torch.empty(0, dtype=torch.float64)

    def prompt(self, batch: int, tokens: int) -> None:
        self.history = torch.empty(0, dtype=torch.float64)
        self.step(batch, tokens)

    def call(self, qkv: torch.Tensor, mask: torch.Tensor = NONE, alibi: torch.Tensor = NONE) -> Any:
        name = f"softmax_context_{self.t.dtype_name}"
        pairs = self.style == "rotate pairs"
        arguments = [qkv, mask, self.rotary or -1, bool(self.rotary) and not pairs, pairs, self.heads, self.kv_heads]
        arguments += [
            self.head_size**-0.25,
            True,
            bool(self.window),
            self.window,
            mask is NONE,
            self.index,
            self.of,
            alibi,
            THETA,
        ]
        if "arg16" in getattr(self.t.module, name).__doc__:  # since DeepSpeed 0.15.2
            arguments += [qkv.shape[1] > 1, None, None]
        return self.t.call(*arguments, function=name)

    def step(self, batch: int, tokens: int = 1) -> None:
        t, heads = self.t, self.heads
        qkv = t.random(batch, tokens, (heads + 2 * self.kv_heads) * self.head_size)
        self.history = torch.cat([self.history, qkv], 1)
        length = self.history.shape[1]
        by_head = self.history.view(batch, length, -1, self.head_size).transpose(1, 2)
        query, key, value = by_head.split([heads, self.kv_heads, self.kv_heads], 1)
        if self.rotary:
            query, key = (rotated(part, self.rotary, self.style != "rotate pairs") for part in (query, key))
        keys, values = (part.repeat_interleave(heads // self.kv_heads, 1) for part in (key, value))
        logits = query[:, :, -tokens:] @ keys.mT / self.head_size**0.5 + hidden_keys(tokens, length, True, self.window)
        mask = padding_mask(t, batch, 1, 1, length) if self.style == "padding" else NONE
        alibi = t.random(batch * heads, 1, length) if self.style == "alibi" else NONE
        for addend in (mask, alibi):
            logits = logits if addend is NONE else logits + addend.view(batch, -1, 1, length)
        context, cached_keys, cached_values = self.call(qkv, mask, alibi)
        t.expect(cached_keys, key)
        t.expect(cached_values, value, slack=0)
        t.expect(context, (logits.softmax(-1) @ values).transpose(1, 2).flatten(2), SCORES_THEN_VALUES)


@check(INFERENCE, "softmax_context_{}", HEADS)
def prompt_then_steps(t: Trial, heads: int, head_size: int, tokens: int, style: str) -> None:
    t.allocate_workspace(heads * head_size, 2, heads, layers=2)
    layers = [Layer(t, heads, head_size, style, index, 2) for index in range(2)]
    for count in (tokens, 1, 1):
        for layer in layers:
            layer.step(2, count)


@check(INFERENCE, "__attend__", Shapes([(4, 128, 62), (1, 384, 9)]))
def values_with_gaps_between_tokens(t: Trial, heads: int, head_size: int, tokens: int) -> None:
    """An encoder's come straight from the packed projection."""
    qkv = t.random(1, tokens, 3 * heads * head_size)
    query, key, value = qkv.view(1, tokens, -1, head_size).transpose(1, 2).chunk(3, 1)
    expected = ((query @ key.mT / head_size**0.5).softmax(-1) @ value).transpose(1, 2).flatten(2)
    no_cache, as_an_encoder, no_rotary = (None, None, None, False, None), (False, False, 0), (-1, False, False, THETA)
    (got,) = t.call(qkv, *no_cache, *as_an_encoder, heads, head_size**-0.5, *no_rotary)
    t.expect(got, expected, SCORES_THEN_VALUES)


@check(INFERENCE, "allocate_workspace_{}", Shapes([(8, 12, 2), (8, 6, 5)], sweep=[(16, 2, 140)]))
def more_tokens_than_allocated(t: Trial, allocated: int, prompt: int, steps: int) -> None:
    t.allocate_workspace(64, 1, 2, tokens=allocated)
    layer = Layer(t, 2, 32)
    for count in (prompt, *[1] * steps):
        layer.step(1, count)


@check(INFERENCE, "allocate_workspace_{}")
def larger_batch_than_allocated(t: Trial) -> None:
    t.allocate_workspace(64, 1, 2, tokens=8)
    layer = Layer(t, 2, 32)
    for batch in (1, 5, 2):
        layer.prompt(batch, 6)
        layer.step(batch)


@check(INFERENCE, "reset_cache", dtypes=("fp16",))
def one_token_after_a_reset(t: Trial) -> None:
    t.allocate_workspace(64, 1, 2)
    layer = Layer(t, 2, 32)
    layer.prompt(1, 3)
    t.call()
    layer.prompt(1, 1)
    layer.step(1)


@check(INFERENCE, "release_workspace", dtypes=("fp16",))
def step_after_a_release(t: Trial) -> None:
    t.allocate_workspace(64, 1, 2)
    layer = Layer(t, 2, 32)
    layer.prompt(1, 3)
    t.call()
    t.call(function="retake_workspace")
    with t.raises("release_workspace"):
        layer.call(t.random(1, 1, 192))


@check(INFERENCE, "retake_workspace", dtypes=("fp16",))
def prompt_after_a_retake(t: Trial) -> None:
    t.allocate_workspace(64, 1, 2)
    t.call(function="release_workspace")
    t.holds(t.call() is True, "it succeeds")
    Layer(t, 2, 32).prompt(1, 3)


@check(INFERENCE, "repeat_kv_cache_{}", in_every_release=False)
def repeat_kv_cache(t: Trial) -> None:
    t.allocate_workspace(64, 6, 2)
    layer = Layer(t, 2, 32)
    layer.prompt(2, 4)
    layer.history = layer.history.repeat_interleave(3, 0)
    expected = layer.history.view(6, 4, 3, 2, 32).permute(2, 0, 3, 1, 4)
    keys, values = t.call(2, 3)
    t.expect(keys, expected[1], slack=0)
    t.expect(values, expected[2], slack=0)
    layer.step(6)


@check(INFERENCE, "softmax_context_int8", Shapes([(6, 6), (1, 9)]), dtypes=("fp16",))
def attention_without_a_cache(t: Trial, queries: int, keys: int) -> None:
    query, key, value = t.random(2, 2, queries, 32), t.random(2, 2, 32, keys), t.random(2, 2, keys, 32)
    mask, new = padding_mask(t, 2, 1, 1, keys), NONE if queries == keys else t.random(2, 1, 64)
    tensors = (query.view(2, queries, 64), key.view(2, keys, 64), new, mask, value.view(2, keys, 64), new)
    context = t.call(*tensors, 2, 0.125, False, True, False, 0, False)[0]
    t.expect(
        context, (query @ key * 0.125 + mask + hidden_keys(queries, keys, True)).softmax(-1) @ value, SCORES_THEN_VALUES
    )


@check(
    INFERENCE,
    "apply_rotary_pos_emb",
    Shapes([(64, 64), (64, 16), (80, 80), (256, 256)], [(size, size) for size in range(32, 257, 8)]),
)
def apply_rotary_pos_emb(t: Trial, head_size: int, rotary: int) -> None:
    tokens = 5
    t.allocate_workspace(2 * head_size, 2, 2, tokens=tokens)
    inputs = [t.random(2, 2, tokens, head_size) for _ in range(2)]
    for actual, given in zip(t.call(*(part.view(2, tokens, -1) for part in inputs), rotary, 3, 2, True, THETA), inputs):
        t.expect(actual.view(given.shape), rotated(given, rotary, True, first=3))


@check(INFERENCE, "apply_rotary_pos_emb")
def apply_rotary_pos_emb_by_head(t: Trial) -> None:
    """As DeepSpeed's own test calls it: the shape counts, and not the number of heads."""
    inputs = [t.random(1, 8, 6, 32) for _ in range(2)]
    for actual, given in zip(t.call(*inputs, 32, 8, 64, False, THETA), inputs):
        t.expect(actual, rotated(given, 32, False, first=8))
