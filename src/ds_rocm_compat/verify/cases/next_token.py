"""The kernels of our `generate` loop: from tokens to their logits, and from those to the next tokens."""

from __future__ import annotations

import dataclasses
import math

import torch
from torch import Tensor

from ...models.fused import reference
from ...models.fused.decoder import Context, Decoder, Inputs
from ...models.fused.rules import Rules
from ...models.fused.sampler import Sampler
from ...models.fused.spec import Attention, CacheGroup, Ends, Frequencies, Linear, Matrix
from ...models.fused.stretch import Stretch
from ...ops import FUSED
from ..registry import Shapes, check
from ..trial import Trial
from .decoder import STYLES, on_gpu, random_layer
from .sampling import top_k_and_top_p_of

# Width, vocabulary, batch, style, and whether torch multiplies.
ENDS = Shapes(
    quick=[
        *((64, 1027, batch, style, False) for batch in (1, 3) for style in ("gpt2", "llama")),
        (50, 33, 2, "llama", False),
        *((264, vocabulary, 5, style, True) for vocabulary, style in ((1027, "gpt2"), (96, "llama"))),
    ],
)


@check(FUSED, "step", ENDS)
@check(FUSED, "step", Shapes([], sweep=[(8, 262_144, 1, "llama", False)]), dtypes=("bf16",))
def embedding_and_head(t: Trial, width: int, vocabulary: int, batch: int, style: str, by_torch: bool) -> None:
    """The layer between them has cases of its own, so the same kernels give its result here."""
    steps, has_rope = 3, style != "gpt2"
    layer = random_layer(t, width, 40, Attention(2, 2, 8, 0.3), STYLES[style].split())
    norm = next(step.norm for step in layer if isinstance(step, Linear))
    head = Matrix(t.random(vocabulary, width, scale=width**-0.5), None if has_rope else t.random(vocabulary))
    ends = Ends(t.random(vocabulary, width), 1.75, None if has_rope else t.random(20, width), Linear([head], norm))
    decoder = Decoder(t.module, [on_gpu(t, layer)])
    decoder.largest_gemv_batch = 0 if by_torch else batch
    positions, frequencies = t.integers(0, 20 - steps, batch, 1, dtype=torch.int64), torch.tensor([1, 0.5, 0.1, 0.01])
    caches = [t.gpu(held.clone()) for held in [t.random(2, batch, 2, 1 + steps, 8)] * 2]

    def context_of(cache: Tensor, step: int) -> Context:
        ropes = [Frequencies(t.gpu(frequencies), 1, t.gpu(positions + step))] * has_rope
        return Context([CacheGroup(cache, 0, 1 + step)], 1 + step, ropes)

    tokens = torch.zeros(batch, dtype=torch.int64).cuda()
    stretch = Stretch(decoder, on_gpu(t, ends), context_of(caches[0], 0), tokens, t.gpu(positions), [None])
    for step in range(steps):
        tokens.copy_(ids := t.integers(0, vocabulary, batch, dtype=torch.int64))
        stretch.launch()
        stretch.advance()
        hidden = t.rounded(ends.table[ids, None] * ends.scale)
        if ends.position_table is not None:
            hidden = t.rounded(hidden + ends.position_table[positions + step])
        (last,) = decoder.run(Inputs(t.gpu(hidden.float()), context_of(caches[1], step)))
        wanted = reference.branch_result([ends.head], last.cpu().double()[:, 0], lambda _, x: x)
        t.expect(stretch.logits, wanted, 2 if by_torch else 1)
    t.holds(caches[0].equal(caches[1]), "it writes the same keys and values")


SETTINGS = {
    "greedy": Rules(),
    "greedy with a penalty": Rules(penalty=3, first_penalised=(0, 2, 5), shortest=99),
    "temperature": Rules(True, temperature=1.5),
    "XTTS's": Rules(True, penalty=10, temperature=0.75, top_k=50, top_p=0.85),
    "top-p": Rules(True, top_p=0.3),
    "top-1": Rules(True, top_k=1),
    "a large top-k": Rules(True, top_k=700, top_p=0.9, shortest=99),
    "min-p": Rules(True, min_p=0.2, top_p=0.95),
}
# Vocabulary, settings, the step between logits, and a soft cap. A coarse step makes many of them equal.
CHOICES = Shapes(
    quick=[
        *((5003, name, step, 0) for name in SETTINGS for step in (1e-4, 0.5)),
        *((7, name, 1e-4, 0) for name in ("greedy", "XTTS's")),
        *((40_001, name, 1e-4, 8) for name in ("greedy", "XTTS's", "top-p")),
        (9000, "a large top-k", 0.25, 0),
    ],
    sweep=[(size, name, 1e-4, 0) for size in (262_144, 270_001) for name in ("greedy", "XTTS's", "top-p")],
    draw=lambda random: (random.randint(3, 9000), random.choice(list(SETTINGS)), random.choice((1e-4, 0.25, 9)), 0),
)


def _probabilities(rules: Rules, sequences: Tensor, scores: Tensor) -> Tensor:
    """The scores are processed in fp32, where that decides which are equal."""
    counts = torch.arange(sequences.shape[1]) >= torch.tensor(rules.first_penalised or [0])[:, None]
    seen = torch.zeros_like(scores).scatter_add(1, sequences, counts.expand_as(sequences).float()) > 0
    scores = torch.where(seen, torch.where(scores < 0, scores * rules.penalty, scores / rules.penalty), scores).double()
    if sequences.shape[1] < rules.shortest:
        scores[:, list(rules.end_tokens)] = -math.inf
    top_p = rules.top_p if rules.top_p < 1 else None
    probabilities = top_k_and_top_p_of(scores / rules.temperature, rules.top_k or scores.shape[1], top_p).softmax(-1)
    return probabilities * (probabilities >= rules.min_p * probabilities.amax(-1, keepdim=True))


@check(FUSED, "choose", CHOICES, dtypes=("fp32", "bf16"))
def next_tokens(t: Trial, vocabulary: int, settings: str, step: float, soft_cap: float) -> None:
    logits = t.rounded((t.random(3, vocabulary + 1, scale=2) / step).round() * step)
    logits[2, : vocabulary - 3] = -math.inf
    scores = reference.soft_capped(logits[:, :vocabulary].to(t.dtype), soft_cap).float()
    sequences = scores.topk(3)[1].repeat(1, 2)
    rules = dataclasses.replace(SETTINGS[settings], end_tokens=(vocabulary - 1, int(scores[0].argmax())), padding=1)
    sampler, have_ended = Sampler(t.module, rules, t.gpu(sequences)), torch.zeros(3, dtype=torch.bool)
    for _ in range(3):
        noise = torch.empty_like(scores).exponential_(generator=t.generator) ** 3  # so that unlikely tokens win too
        sampler.draw(t.gpu(logits)[:, :vocabulary], soft_cap, t.gpu(noise))
        tokens = (_probabilities(rules, sequences, scores) / (noise if rules.samples else 1)).nan_to_num(0).argmax(-1)
        tokens[have_ended] = rules.padding
        have_ended |= torch.isin(tokens, torch.tensor(rules.end_tokens))
        sequences = torch.cat([sequences, tokens[:, None]], 1)
        t.holds(sampler.wait() == (tokens.tolist(), bool(have_ended.all())), "it draws the same tokens")
    t.holds(sampler.sequences.cpu().equal(sequences), "it appends them")


@check(FUSED, "choose", Shapes([("nan",), ("inf",), ("-inf",)]), dtypes=("fp16",))
def logits_that_are_not_finite(t: Trial, value: str) -> None:
    logits, prompt = t.random(2, 3000), t.gpu(torch.zeros(2, 1, dtype=torch.int64))
    logits[1, 0 if value == "-inf" else 2500 :] = float(value)
    greedy, sampled = (Sampler(t.module, SETTINGS[name], prompt) for name in ("greedy", "XTTS's"))
    greedy.draw(t.gpu(logits))
    t.holds(greedy.wait()[0] == logits.argmax(-1).tolist(), "greedy search takes torch's argmax")
    sampled.draw(t.gpu(logits), noise=t.gpu(torch.ones(2, 3000)))
    with t.raises("nan"):
        sampled.wait()
