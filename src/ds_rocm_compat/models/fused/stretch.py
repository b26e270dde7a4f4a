"""A stretch of tokens, each of which goes from its id to its logits in one native call."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from .abi import launch_on
from .decoder import Context, Decoder
from .spec import Ends


class Stretch:
    """A launch writes only the cache's next slot, and `advance` makes that count. The caller keeps within the room.

    `tokens` and `positions` have one element for each sequence. The mask's memory must go on past its end, with ones.
    """

    def __init__(
        self,
        decoder: Decoder,
        ends: Ends,
        context: Context,
        tokens: Tensor,
        positions: Tensor,
        limits: Sequence[int | None],
    ) -> None:
        self._decoder, self.soft_cap, self.count = decoder, ends.soft_cap, 0
        self.logits = torch.empty(len(tokens), ends.head.outputs, dtype=decoder.dtype, device=decoder.device)
        embedding, head = decoder.packer.pack_ends(ends)
        embedding.tokens, embedding.positions = tokens.data_ptr(), positions.data_ptr()
        self._held: list[object] = [context, tokens, positions, head]
        self._call = call = decoder.make_call(len(tokens), 1, context, self._held)
        call.embedding, call.head, call.logits = embedding, ctypes.addressof(head), decoder.array_of(self.logits)
        decoder.give_memory(call, decoder.dtype, self._held)
        self._groups = [*zip((decoder.abi.CacheGroup * len(limits)).from_address(call.cache), limits)]
        self._positions = [call.embedding, *(rope.frequencies for rope in call.ropes)]

    def launch(self) -> None:
        launch_on(self._decoder.device, self._decoder.kernels.step, self._call)

    def advance(self) -> None:
        self.count += 1
        self._call.past_tokens += 1
        for holder in self._positions:
            holder.position_offset = self.count
        for group, limit in self._groups:
            group.end += 1
            if limit is not None:
                group.begin = max(group.begin, group.end - limit)
