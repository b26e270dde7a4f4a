"""A mixture of experts: choosing them, sorting the tokens by them, their products, and mixing the results."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops import EXPERTS, RAGGED
from ..registry import UNTYPED, Shapes, check
from ..trial import Trial
from .ragged import HALVES, PADDING
from .rowwise import gelu

# Tokens, experts, choices, width. Upstream's kernels have top-k of 1, 2, 4 and 8, 256 experts and 12288 channels.
ROUTES = Shapes(
    quick=[(5, 8, 2, 64), (9, 60, 4, 136), (4, 6, 3, 8), (3, 300, 10, 16), (2, 4, 1, 12296)],
    sweep=[(7, experts, choices, 24) for experts in (32, 33, 64, 257, 1100) for choices in (1, 6, 8, 32)],
    draw=lambda random: (
        random.randint(1, 50),
        random.randint(8, 200),
        random.randint(1, 8),
        8 * random.randint(1, 99),
    ),
)


def _integers(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.full(shape, 77, dtype=dtype)


def _routes(t: Trial, tokens: int, experts: int, choices: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each expert's count; each choice's expert, its offset among that expert's rows, and its slot."""
    chosen = torch.rand(tokens, experts, generator=t.generator).argsort()[:, :choices]
    counts, slots = chosen.flatten().bincount(minlength=experts), chosen.flatten().argsort().argsort().view_as(chosen)
    offsets = slots - (counts.cumsum(0) - counts)[chosen]
    padded = (F.pad(part, (0, 0, 0, PADDING), value=-1).int() for part in (chosen, offsets, slots))
    return counts.int(), next(padded), next(padded), next(padded)


@check(RAGGED, "top_k_gating", ROUTES)
def gating(t: Trial, tokens: int, experts: int, choices: int, width: int) -> None:
    """The logits are coarse, so that there are ties. The lower index wins those."""
    logits, counts = (t.random(tokens + PADDING, experts) * 2).round() / 2, torch.zeros(experts).int()
    scores, chosen, offsets = (_integers(tokens + PADDING, choices) for _ in range(3))
    t.call(counts, scores := scores.float(), chosen, offsets, logits, torch.tensor([tokens, 1]).int())
    best, order = logits[:tokens].softmax(-1).sort(descending=True, stable=True)
    t.expect(t.gpu(chosen), F.pad(order[:, :choices], (0, 0, 0, PADDING), value=-1).int(), slack=0)
    t.expect(t.gpu(scores)[:tokens], best[:, :choices].float(), slack=256 * 2**-23 / t.tolerance)
    t.expect(t.gpu(counts), wanted := order[:, :choices].flatten().bincount(minlength=experts).int(), slack=0)
    slots = t.gpu(offsets).cpu()[:tokens] + (wanted.cumsum(0) - wanted)[order[:, :choices]]
    t.expect(slots.flatten().sort().values, torch.arange(tokens * choices), slack=0)


@check(RAGGED, "top_k_gating")
def gating_of_nan(t: Trial) -> None:
    scores, chosen = torch.zeros(1, 2), _integers(1, 2)
    t.call(torch.zeros(4).int(), scores, chosen, _integers(1, 2), t.unwritten(1, 4), torch.tensor([1, 1]).int())
    t.holds(t.gpu(chosen).tolist() == [[0, 1]] and t.gpu(scores).isnan().all(), "experts that exist get NaN")


@check(RAGGED, "moe_scatter", ROUTES, HALVES)
def scatter(t: Trial, tokens: int, experts: int, choices: int, width: int) -> None:
    counts, chosen, offsets, slots = _routes(t, tokens, experts, choices)
    by_token, by_slot = t.random(tokens + PADDING, width), t.unwritten(chosen.numel(), width)
    ends, found = _integers(experts, dtype=torch.int64), _integers(*chosen.shape)
    t.call(by_slot, ends, found, by_token, counts, chosen, offsets)
    t.expect(t.gpu(ends), counts.cumsum(0), slack=0)
    t.expect(t.gpu(found), slots, slack=0)
    t.expect(t.gpu(by_slot).cpu()[slots[:tokens].long()], by_token[:tokens, None].expand(-1, choices, -1), slack=0)


@check(RAGGED, "moe_gather", ROUTES, HALVES)
def gather(t: Trial, tokens: int, experts: int, choices: int, width: int) -> None:
    counts, _, _, slots = _routes(t, tokens, experts, choices)
    by_slot, scores = t.random(slots.numel(), width), torch.rand(slots.shape, generator=t.generator)
    for normalises in (False, True):
        by_token, weights = t.random(len(slots), width), scores / scores.sum(1, keepdim=True) if normalises else scores
        t.call(by_token, by_slot, scores, slots, counts, normalises)
        by_token[:tokens] = (by_slot[slots.long()] * weights[..., None]).sum(1)[:tokens]
        t.expect(t.gpu(by_token), by_token)
    t.holds(not t.gpu(counts).any(), "it clears the counts")


# The rows of each expert, inputs, outputs.
PRODUCTS = Shapes(
    quick=[((1, 0, 0, 1), 64, 136), ((5, 0, 9, 1, 4), 1100, 24), ((40, 0, 21), 64, 72), ((2, 3), 33, 50)]
    + [((5, 9, *(0,) * 16), 1100, 24), ((9, 0, 12) * 14, 16, 16), ((200, 0, 60), 16, 20)],
    sweep=[((1,) * 300, 8, 8), ((0, 0), 8, 8), ((254, 0), 16, 16), ((255, 0), 16, 16)],
    draw=lambda random: (tuple(random.choices(range(12), k=6)), random.randint(1, 300), 8 * random.randint(1, 20)),
)


@check(EXPERTS, "moe_gemm", PRODUCTS, HALVES)
def products(t: Trial, counts: tuple[int, ...], inputs: int, outputs: int) -> None:
    x, weights = t.random(sum(counts) + PADDING, inputs), t.random(len(counts), inputs, outputs, scale=inputs**-0.5)
    biases, ends = t.random(len(counts), outputs), torch.tensor(counts).cumsum(0)
    for code, activation in ((0, gelu), (1, F.relu), (2, F.silu), (6, torch.clone)):
        output = t.random(len(x), outputs)
        t.call(output, x, weights, None if code == 2 else biases, ends, code)
        sums = [
            rows @ weight + bias * (code != 2)
            for rows, weight, bias in zip(x[:-PADDING].split(counts), weights, biases)
        ]
        output[:-PADDING] = activation(torch.cat(sums))
        t.expect(t.gpu(output), output)


@check(EXPERTS, "mixed_gemm", dtypes=UNTYPED)
@check(EXPERTS, "mixed_moe_gemm", dtypes=UNTYPED)
def integer_weights(t: Trial) -> None:
    with t.raises("CUTLASS"):
        t.call(*[t.random(8, 8)] * 4, None, 8, 6)
