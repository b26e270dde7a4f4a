"""The engine's attention, over keys that lie in blocks."""

from __future__ import annotations

import torch

from ...ops import RAGGED
from ..registry import Shapes, check
from ..trial import Trial
from .attention import SCORES_THEN_VALUES, THETA, rotated
from .ragged import HALVES, MIXED, Batch
from .softmax import hidden_keys

# Each text's past tokens and new ones.
TEXTS = {
    "decoding": ((0, 1), (63, 1), (64, 1), (300, 1)),
    "one long": ((1500, 1),),
    "many": tuple((past, 1) for past in range(0, 140, 2)),
    "mixed": MIXED,
    "prompts": ((0, 70), (9, 1), (100, 40), (0, 33)),
    "long prompts": ((0, 600), (30, 1100)),
}
# Query heads, key heads, head size, block size, texts.
SHAPES = Shapes(
    quick=[(4, 2, 64, 64, name) for name in TEXTS if name != "long prompts"]
    + [(7, 1, 128, 64, "decoding"), (2, 2, 80, 32, "mixed"), (2, 1, 20, 24, "mixed"), (2, 1, 16, 128, "long prompts")],
    sweep=[(2, 1, size, 16, "mixed") for size in (8, 24, 96, 160, 256, 264)]
    + [(2 * group, 2, 32, 16, "many") for group in (1, 2, 3, 5, 8)],
    draw=lambda random: (2 * random.randint(1, 5), 2, 8 * random.randint(1, 16), 32, random.choice(list(TEXTS)[:5])),
)


def attended(query: torch.Tensor, held: torch.Tensor, causal: bool = True, window: int = 0) -> torch.Tensor:
    """Of [tokens, heads, head size] and [tokens, 2, key heads, head size]."""
    keys, values = held.repeat_interleave(query.shape[1] // held.shape[2], 2).permute(1, 2, 0, 3)
    scores = query.transpose(0, 1) @ keys.mT * query.shape[2] ** -0.5
    return (
        ((scores + hidden_keys(len(query), len(held), causal, window)).softmax(-1) @ values).transpose(0, 1).flatten(1)
    )


@check(RAGGED, "flash_attn_by_atoms", SHAPES, HALVES)
def paged(t: Trial, heads: int, key_heads: int, size: int, block_size: int, texts: str) -> None:
    batch = Batch(t, TEXTS[texts], block_size)
    cache, qkv = t.unwritten(batch.block_count, block_size, 2, key_heads, size), t.random(batch.tokens, heads + 1, size)
    for text, lengths in enumerate(batch.texts):
        cache[batch.slots(text)] = t.random(sum(lengths), 2, key_heads, size)
    # Without the causal mask, a query sees the keys to the end of its atom.
    for causal, queries_each in ((True, 16), (False, batch.tokens)):
        output, query = t.unwritten(batch.tokens, heads * size), t.gpu(qkv).flatten(1)[:, :-size]
        t.call(output, query, *t.gpu(cache).unbind(2), batch.atoms(t, queries_each), size**-0.5, causal)
        for text in range(len(batch.texts)):
            expected = attended(qkv[batch.rows(text), :-1], cache[batch.slots(text)], causal)
            t.expect(t.gpu(output)[batch.rows(text)], expected, SCORES_THEN_VALUES)


@check(RAGGED, "__store_and_attend__", Shapes([("decoding", 40), ("prompts", 24), ("long prompts", 530)]), HALVES)
def sliding_window(t: Trial, texts: str, window: int) -> None:
    batch, size, turned, factor = Batch(t, TEXTS[texts]), 16, 8, 1.25
    cache, qkv = t.random(batch.block_count, 16, 2, 1, size), t.random(batch.tokens, 4, size)
    output, frequencies = t.unwritten(batch.tokens, 2 * size), THETA ** -(torch.arange(0, turned, 2) / turned)
    given = output, t.gpu(qkv).flatten(1), cache, frequencies, factor, size**-0.5, window
    t.module.__store_and_attend__(*t.gpu([*given]), batch.atoms(t, 64), -1, *t.gpu([*batch.arguments]))
    for text, (past, _) in enumerate(batch.texts):
        new, held = qkv[batch.rows(text)], cache[batch.slots(text)]
        new[:, :3] = rotated(new[:, :3].transpose(0, 1), turned, True, past).transpose(0, 1)
        new[:, :3, :turned] *= factor
        held[past:, :, 0] = t.rounded(new[:, 2:])
        t.expect(
            t.gpu(output)[batch.rows(text)], attended(t.rounded(new[:, :2]), held, window=window), SCORES_THEN_VALUES
        )
