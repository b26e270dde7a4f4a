from __future__ import annotations

import math

import torch

from ...ops import INFERENCE
from ..registry import Shapes, check
from ..trial import NONE, Trial

STYLES = ("plain", "causal", "padding", "square", "alibi", "local")
_LENGTHS = [edge + step for edge in (2048, 4096, 8192, 16384, 32768) for step in (-1, 0, 1)]
SCORES = Shapes(
    quick=[(9, 9, style) for style in STYLES]
    + [(1, 300, "padding"), (1, 40, "local"), (1, 1025, "alibi"), (1, 8200, "plain")],
    sweep=[(1, keys, "padding") for keys in (1, 2, 255, 257, *range(8, 1025, 8), *_LENGTHS)]
    + [(length, length, style) for length in (2, 33, 65) for style in STYLES],
    draw=lambda random: (
        random.randint(1, 4),
        random.randint(4, 3000),
        random.choice(("plain", "padding", "square", "alibi")),
    ),
)


def hidden_keys(queries: int, keys: int, causal: bool, window: int = 0) -> torch.Tensor:
    """An additive mask, for queries that are the last of the keys."""
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    hidden = (distance < 0) & causal | (distance >= window) & (window > 0)
    return torch.zeros(queries, keys, dtype=torch.float64).masked_fill(hidden, -math.inf)


def padding_mask(t: Trial, *shape: int) -> torch.Tensor:
    """As transformers makes it. The first key is never masked."""
    mask = (t.random(*shape) > 0.5).double() * torch.finfo(t.dtype).min
    mask[..., 0] = 0
    return mask


@check(INFERENCE, "softmax_{}", SCORES)
def softmax(t: Trial, queries: int, keys: int, style: str) -> None:
    batch, heads, scale, window = 2, 3, 0.5, 5 if style == "local" else 0
    scores, mask, alibi = t.random(batch, heads, queries, keys, scale=3), NONE, NONE
    causal = style in ("causal", "local") and queries == keys
    logits = scores * scale + hidden_keys(queries, keys, causal, window)
    if style in ("padding", "square", "alibi"):
        mask = padding_mask(t, batch, 1, queries if style == "square" else 1, keys)
        logits = logits + mask
    if style == "alibi":  # the second of two ranks
        alibi = t.random(batch * 2 * heads, 1, keys)
        logits = logits + alibi.view(batch, 2 * heads, 1, keys)[:, heads:]
    t.expect(
        t.call(scores, mask, alibi, causal, False, bool(window), window, False, scale, heads, 2), logits.softmax(-1)
    )


@check(INFERENCE, "softmax_{}", Shapes([("batch",), ("shared",), ("per head",), ("spare column",), ("boolean",)]))
def softmax_mask_forms(t: Trial, form: str) -> None:
    scores = t.random(2, 3, 4, 10)
    shape = {"batch": (2, 10), "shared": (1, 1, 4, 10), "per head": (2, 3, 4, 10)}.get(form, (2, 1, 4, 11))
    mask = padding_mask(t, *shape)
    expected = (scores + (mask[:, None, None] if form == "batch" else mask[..., :10])).softmax(-1)
    t.expect(
        t.call(scores, mask == 0 if form == "boolean" else mask, NONE, False, False, False, 0, False, 1.0, 0, 1),
        expected,
    )


@check(INFERENCE, "softmax_{}")
def softmax_of_very_low_scores(t: Trial) -> None:
    """Upstream stands -10000 in for minus infinity."""
    scores = t.random(1, 2, 6, 6, mean=-20000)
    actual = t.call(scores, NONE, NONE, True, False, False, 0, False, 1.0, 0, 1)
    t.expect(actual, (scores + hidden_keys(6, 6, True)).softmax(-1))
