"""The fused route's kernels for `generate`'s logits processors."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...models.fused import scores as kernels
from ...ops import FUSED
from ..registry import Shapes, check
from ..trial import Trial


@check(FUSED, "penalise", Shapes([(1, 1026, 300), (3, 7, 2000), (2, 50257, 0)]), dtypes=("fp32",))
def repetition_and_temperature(t: Trial, batch: int, vocabulary: int, length: int) -> None:
    scores, text = t.random(batch, vocabulary), t.integers(0, vocabulary, batch, length, dtype=torch.int64)
    seen = torch.zeros(batch, vocabulary, dtype=torch.bool).scatter(1, text, True)
    expected = torch.where(seen, torch.where(scores < 0, scores * 10, scores / 10), scores) / 0.75
    t.expect(kernels.penalise(t.module, t.gpu(scores), t.gpu(text), 10, 0.75), expected)


# Vocabulary, k, p, the fewest to keep, and the step between scores: a coarse one makes many of them equal.
CUTS = Shapes(
    quick=[
        *((1026, 50, p, 1, step) for p in (None, 0.85, 0.01) for step in (1e-4, 0.5)),
        (5000, 1024, 0.97, 1, 0.125),
        (3001, 5, 0.63, 1, 100),
        (20, 50, 0.1, 3, 0.25),
    ],
    draw=lambda random: (
        random.randint(2, 9000),
        random.randint(1, 99),
        random.random(),
        2,
        random.choice((1e-4, 0.25)),
    ),
)


def top_k_and_top_p_of(scores: Tensor, k: int, p: float | None, fewest: int = 1) -> Tensor:
    scores = scores.masked_fill(scores < scores.topk(min(k, scores.shape[1]))[0][:, -1:], -math.inf)
    if p is None:
        return scores
    rising, order = scores.sort(stable=True)
    dropped = rising.softmax(-1).cumsum(-1) <= 1 - p
    dropped[:, -fewest:] = False
    return scores.masked_fill(dropped.scatter(1, order, dropped), -math.inf)


@check(FUSED, "keep_top", CUTS, dtypes=("fp32",))
def top_k_and_top_p(t: Trial, vocabulary: int, k: int, p: float | None, fewest: int, step: float) -> None:
    scores = t.rounded((t.random(3, vocabulary, scale=2) / step).round() * step)
    scores[2, : vocabulary - 2] = -math.inf
    expected = top_k_and_top_p_of(scores, k, p, fewest)
    t.holds(kernels.keep_top(t.module, t.gpu(scores), k, p, fewest).cpu().equal(expected.float()), "it keeps the same")
