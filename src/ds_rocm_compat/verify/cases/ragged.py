"""The engine's batches of texts of mixed length: their embedding, their atoms and their KV cache."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...ops import RAGGED
from ..registry import UNTYPED, Shapes, check
from ..trial import Trial
from .attention import THETA, rotated

HALVES = ("fp16", "bf16")
MIXED = ((0, 5), (70, 1), (3, 20))  # each text's past tokens and new ones
PADDING = 2  # rows past the last token, which no kernel may touch


class Batch:
    """As DeepSpeed's RaggedBatchWrapper lays one out. The texts' blocks are shuffled."""

    def __init__(self, t: Trial, texts: Sequence[tuple[int, int]], block_size: int = 16, first_block: int = 0) -> None:
        self.texts, self.block_size = texts, block_size
        self.starts = [0, *itertools.accumulate(new for _, new in texts)]
        self.tokens = self.starts[-1]
        counts = [-(-(past + new) // block_size) for past, new in texts]
        self.block_count = first_block + sum(counts)
        self.blocks = (torch.randperm(sum(counts), generator=t.generator) + first_block).int().split(counts)
        self.metadata = torch.tensor([self.tokens, len(texts)]).int()
        self.pieces = torch.tensor([[start, new, past, 0] for start, (past, new) in zip(self.starts, texts)]).int()
        owners = [index for index, (_, new) in enumerate(texts) for _ in range(new)]
        self.text_of_token = torch.tensor(owners + [-1] * PADDING).int()
        self.addresses = torch.tensor([t.gpu(blocks).data_ptr() for blocks in self.blocks])
        self.arguments = self.metadata, self.pieces, self.text_of_token, self.addresses

    def rows(self, text: int) -> slice:
        return slice(self.starts[text], self.starts[text + 1])

    def slots(self, text: int) -> tuple[Tensor, Tensor]:
        """The block and the place in it of each of the text's tokens."""
        positions = torch.arange(sum(self.texts[text]))
        return self.blocks[text].long()[positions // self.block_size], positions % self.block_size

    def atoms(self, t: Trial, queries_each: int) -> Tensor:
        atoms = torch.zeros(self.tokens, 8, dtype=torch.int32)
        given = self.metadata, self.pieces, self.addresses, queries_each, self.block_size
        return atoms[: t.module.build_atoms(atoms, *given)]


@check(RAGGED, "ragged_embed", Shapes([(64,), (4104,)]))
def embed(t: Trial, width: int) -> None:
    batch, words, places = Batch(t, MIXED), t.random(50, width), t.random(80, width)
    positions = torch.cat([torch.arange(past, past + new) for past, new in MIXED])
    for kind, added in ((torch.int64, places), (torch.int32, None)):
        ids, output = t.integers(0, 50, batch.tokens + PADDING, dtype=kind), t.random(batch.tokens + PADDING, width)
        t.call(output, ids, words, added, 2, *batch.arguments)
        output[:-PADDING] = words[ids[:-PADDING].long()] + (0 if added is None else places[positions + 2])
        t.expect(t.gpu(output), output)


@check(RAGGED, "gather_for_logits", Shapes([(64,), (4104,)]))
def last_tokens(t: Trial, width: int) -> None:
    batch, output = Batch(t, MIXED), t.unwritten(len(MIXED), width)
    states = t.random(batch.tokens, width)
    t.call(output, states, batch.metadata, batch.pieces)
    t.expect(t.gpu(output), states[torch.tensor(batch.starts[1:]) - 1], slack=0)


@check(RAGGED, "build_atoms", dtypes=UNTYPED)
def atoms(t: Trial) -> None:
    batch = Batch(t, MIXED)
    expected = [[0, 5, 1, 5, 0], [5, 1, 5, 71, 70], [6, 8, 1, 11, 3], [14, 8, 2, 19, 11], [22, 4, 2, 23, 19]]
    t.expect(batch.atoms(t, 8)[:, 2:7], torch.tensor(expected).int())
    t.expect(batch.atoms(t, 8).view(torch.int64)[:, 0], batch.addresses[[0, 1, 2, 2, 2]])
    with t.raises("needs 5 atoms"):
        t.module.build_atoms(torch.zeros(4, 8).int(), batch.metadata, batch.pieces, batch.addresses, 8, 16)


# Query heads, key heads, head size, how much of a head turns.
HEADS = Shapes(
    quick=[(4, 4, 64, 64), (9, 3, 64, 64), (6, 1, 80, 32), (2, 1, 256, 256), (71, 1, 16, 16)],
    sweep=[(2 * ratio, 2, size, size) for ratio in (1, 2, 3, 7, 12) for size in (8, 48, 96, 128)] + [(2, 1, 1030, 8)],
    draw=lambda random: (2 * random.randint(1, 20), 2, size := 8 * random.randint(1, 20), random.choice((size, 4))),
)


@check(RAGGED, "linear_kv_copy", HEADS, HALVES)
@check(RAGGED, "kv_rotary_embeddings", HEADS, HALVES)
@check(RAGGED, "kv_trained_rotary_embeddings", HEADS, HALVES)
def new_keys(t: Trial, heads: int, key_heads: int, size: int, turned: int) -> None:
    """The last text is long, as frequencies of 16 bits would turn its late tokens wrongly."""
    batch, widths = Batch(t, (*MIXED, (1100, 2)), 64), [heads, key_heads, key_heads]
    qkv, cache = (
        t.random(batch.tokens + PADDING, sum(widths), size),
        t.unwritten(batch.block_count, 64, 2, key_heads, size),
    )
    settings = {
        "linear_kv_copy": [],
        "kv_rotary_embeddings": [turned, THETA],
        "kv_trained_rotary_embeddings": [THETA ** -(torch.arange(0, turned, 2) / turned)],
    }[t.function]
    t.call(cache, *(part.flatten(1) for part in t.gpu(qkv).split(widths, 1)), *settings, *batch.arguments)
    written = t.gpu(cache).cpu()
    for text, (past, _) in enumerate(batch.texts):
        query, key, value = qkv[batch.rows(text)].split(widths, 1)
        if settings:
            query[:], key = (rotated(part.transpose(0, 1), turned, True, past).transpose(0, 1) for part in (query, key))
        slots = tuple(index[past:] for index in batch.slots(text))
        t.expect(written[slots], torch.stack([key, value], 1))
        written[slots] = torch.nan
    t.holds(written.isnan().all(), "it writes no other slot")
    t.expect(t.gpu(qkv)[:, :heads], qkv[:, :heads])
