"""Computes each token's logits while the host still waits for that token, wherever the model allows it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...messages import CompatError
from ..hf.generation import Forwards
from ..hf.kv_cache import KVCache, is_dynamic
from ..unsupported import Unsupported, require
from . import kv_buffers, reference, self_check
from .call import Call, given_arguments, new_tokens
from .decoder import Context
from .forward import FusedForward
from .lm_head import HeadSnapshot, read_ends
from .ropes import BodyRope
from .sampler import Sampler
from .spec import Ends
from .stretch import Stretch

ARGUMENTS = {"input_ids", "past_key_values", "cache", "attention_mask", "position_ids", "cache_position", "use_cache"}
FEWEST_SLOTS = 32  # that a stretch claims, unless fewer tokens remain


@dataclass
class HeadChecks:
    """What is known of one model's embedding and head."""

    snapshot: HeadSnapshot | None = None
    passed: set[object] = field(default_factory=set)
    have_failed: bool = False


class Lookahead:
    """Each token has a `start`, and unless it ends the text, an `accept`. The caller's cache lags until `close`."""

    def __init__(
        self, model: Any, body: Any, forward: FusedForward, checks: HeadChecks, forwards: Forwards, sampler: Sampler
    ) -> None:
        self._model, self._body, self._forward, self._checks = model, body, forward, checks
        self._forwards, self._sampler = forwards, sampler
        self._stretch: Stretch | None = None
        self._unchecked: tuple[object, Tensor] | None = None

    def start(self) -> None:
        if self._stretch and self._stretch.count == self._room:
            self.close()
        if not self._stretch:
            try:
                self._open()
            except Unsupported:  # the body says why if it concerns the kernels, and else little is lost
                return
            except CompatError:  # the kernels for a quantized head cannot be built, which that head has said
                self._checks.have_failed = True
        if self._stretch:
            self._stretch.launch()

    def accept(self) -> Stretch | None:
        """None if the model's `forward` must compute this token."""
        if not self._stretch:
            return None
        if not self._snapshot.is_current(self._model, self._body):
            self.close()
            return None
        if self._kind not in self._checks.passed:
            self._unchecked = self._kind, reference.soft_capped(self._stretch.logits, self._stretch.soft_cap)
            self.close()
            return None
        self._stretch.advance()
        return self._stretch

    def compare(self, logits: Tensor) -> None:
        """The self-check, given the logits that `forward` has computed for the same token."""
        if not self._unchecked:
            return
        (kind, ours), self._unchecked = self._unchecked, None
        if not logits.isfinite().all():
            return
        if self_check.logits_agree(ours, logits):
            self._checks.passed.add(kind)
        else:
            self._checks.have_failed = True
            name = type(self._model).__name__
            self._forward.warn_once(
                f"{name} runs its own embedding and head, because the kernels' logits differ from its own"
            )

    def close(self) -> None:
        stretch, self._stretch = self._stretch, None
        if stretch:
            kv_buffers.append_tokens(self._cache, self._decoder, self._groups, stretch.count)
            self._forwards.skip(stretch.count)
            del self._cache, self._groups

    def _open(self) -> None:
        model, body, sampler = self._model, self._body, self._sampler
        snapshot = self._snapshot = self._head_snapshot()
        inputs = self._forwards.prepare(sampler.sequences)
        given = given_arguments(body, (), inputs)
        require(given.pop("logits_to_keep", 0) in (0, 1), "it keeps other logits")
        require(given.keys() <= ARGUMENTS and new_tokens(given) == 1, "it takes other arguments")
        call = Call(body, given)
        require(is_dynamic(call.past) and call.past_tokens and not call.autocast, "its cache or its dtype is special")
        decoder = self._decoder = call.check(snapshot.of_body)
        kind = self._forward.checked_kind(call)
        ends, positions = read_ends(snapshot.of_body, model, body), call.positions().expand(call.batch, 1).contiguous()
        require((positions.dtype, positions.device) == (torch.int64, decoder.device), "its positions are special")
        require(sampler.tokens.device == decoder.device, "its tokens are on another device")
        has_each_token = ends.head.outputs <= len(ends.table) and 0 <= sampler.rules.padding < len(ends.table)
        require(has_each_token, "a token may have no embedding")
        decoder.packer.pack_ends(ends)  # a refusal after the claim below would cost a copy of the cache
        most = self._most_tokens(call, ends, positions)

        cache = KVCache(call.past)
        groups = kv_buffers.claim_room(cache, decoder, call.batch, int(min(most, FEWEST_SLOTS)))
        room = int(min(most, *(buffer.shape[3] - end for buffer, _, end in groups)))
        self._room = decoder.tokens_of_same_variants(call.batch, call.past_tokens, room)
        ropes = [rope.frequencies(body, positions) for rope in snapshot.of_body.ropes if isinstance(rope, BodyRope)]
        context = Context(groups, call.past_tokens, ropes, _with_ones_behind(call.mask, self._room))
        self._cache, self._groups = cache, groups
        self._kind = kind, ends.head.outputs, bool(ends.soft_cap)
        self._stretch = Stretch(decoder, ends, context, sampler.tokens, positions, kv_buffers.limits_of(cache, groups))

    def _head_snapshot(self) -> HeadSnapshot:
        checks, model, body = self._checks, self._model, self._body
        require(not checks.have_failed and vars(body).get("forward") is self._forward, "it is turned off")
        if not (checks.snapshot and checks.snapshot.is_current(model, body)):
            snapshot = self._forward.usable_snapshot()
            assert snapshot.decoder
            checks.snapshot = HeadSnapshot(snapshot.decoder.kernels, snapshot, model, body)
        require(checks.snapshot.is_plain, "its embedding, its head or its own code has been changed")
        are_fixed = all(isinstance(rope, BodyRope) and rope.is_fixed for rope in checks.snapshot.of_body.ropes)
        require(are_fixed and self._forwards.advances_positions, "its angles do not follow from the token's place")
        return checks.snapshot

    def _most_tokens(self, call: Call, ends: Ends, positions: Tensor) -> float:
        """That the model would treat as it does this one."""
        length = self._sampler.length
        bounds = [self._sampler.rules.longest - length, call.snapshot.longest_sequence - call.past_tokens]
        # Phi-3 reads the whole text anew when it outgrows this.
        if call.past_tokens <= (restart := getattr(self._model.config, "original_max_position_embeddings", None) or -1):
            bounds.append(restart + 1 - length)
        if ends.position_table is not None:
            lowest, highest = map(int, positions.aminmax())
            bounds.append(len(ends.position_table) - highest if lowest >= 0 else 0)
        require(min(bounds) > 0, "this token is a special one")
        return min(bounds)


def _with_ones_behind(mask: Tensor | None, count: int) -> Tensor | None:
    if mask is None:
        return None
    return torch.cat([mask.bool(), mask.new_ones(len(mask), count, dtype=torch.bool)], 1)[:, : mask.shape[1]]
