"""Holds the sampler to transformers' own processors, on made-up logits. It leaves torch's generator as it is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .reference import soft_capped
from .rules import Rules
from .sampler import Sampler

VOCABULARY = 40_001  # more than a block reads at once
SOFT_CAP = 30.0
RAREST = 1e-20  # of the probabilities that fp32 holds well


def agrees(kernels: ModuleType, rules: Rules, processors: Sequence[Any], prompt: Tensor) -> bool:
    generator = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(VOCABULARY, generator=generator, device="cpu").float()).to(prompt.device)
    # The likeliest tokens are penalised, so that it shows.
    sequences = logits.topk(3)[1][torch.arange(prompt.shape[1], device=prompt.device) % 3].expand(prompt.shape)
    logits = logits.expand(len(prompt), -1)
    for soft_cap in (0, SOFT_CAP):
        scores = soft_capped(logits, soft_cap).clone()
        for processor in processors:
            scores = processor(sequences, scores)
        for wanted, noise in _telling_draws(scores) if rules.samples else [(scores.argmax(-1), None)]:
            sampler = Sampler(kernels, rules, sequences)
            sampler.draw(logits, soft_cap, noise)
            if sampler.wait()[0] != wanted.tolist():
                return False
    return True


def _telling_draws(scores: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """A token of each row, and noise with which it just wins. Any that should have been dropped would win by far."""
    probabilities = scores.softmax(-1)
    order = scores.argsort(-1, descending=True)
    possible = (probabilities > RAREST).sum(-1, keepdim=True)
    level = torch.where(probabilities > RAREST, probabilities, 1.0).masked_fill(scores.isneginf(), RAREST**1.5)
    # Where top-p keeps many, rounding may move its cut by a few.
    are_many = possible > 100
    for rank in (torch.zeros_like(possible), torch.where(are_many, possible * 9 // 10, possible - 1)):
        wanted = order.gather(1, rank)
        noise = torch.where(are_many & scores.isneginf(), torch.inf, level)
        yield wanted[:, 0], noise.scatter(1, wanted, 0.98 * level.gather(1, wanted))
