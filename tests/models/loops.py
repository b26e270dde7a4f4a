"""Runs `generate` on a plain model and on its accelerated copy, and compares all that it leaves behind."""

import contextlib
import copy
from collections import Counter
from typing import Any, NamedTuple
from unittest import mock

import torch
from tiny_models import CACHE, assert_close, engine_of, model, tokens

from ds_rocm_compat.models.fused import generate
from ds_rocm_compat.models.fused.stretch import Stretch


class Streamer:
    """It calls `then` once it has seen the prompt and `after` tokens."""

    def __init__(self, after=None, then=None):
        self.seen, self._after, self._then = [], after, then

    def put(self, ids):
        self.seen.append((ids.device.type, ids.dtype, ids.tolist()))
        if len(self.seen) - 1 == self._after:
            self._then()

    def end(self):
        self.seen.append("end")


class Outcome(NamedTuple):
    sequences: torch.Tensor
    cache: Any
    generator: torch.Tensor
    streamed: list


def run(made, ids, seed=0, streamer=None, **settings):
    """A streamer of False leaves it out."""
    streamer = Streamer() if streamer is None else streamer
    given = {name: value.cuda() if torch.is_tensor(value) else value for name, value in settings.items()}
    defaults = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": 999}
    if ids is not None:
        defaults |= {"input_ids": ids.cuda(), "attention_mask": torch.ones_like(ids).cuda()}
    torch.manual_seed(seed)
    output = made.generate(**defaults | given, streamer=streamer or None, return_dict_in_generate=True)
    return Outcome(output.sequences.cpu(), output[CACHE], torch.cuda.get_rng_state(), streamer and streamer.seen)


def assert_same_cache(got, wanted, mask=None):
    """But for padding, whose keys and values have no meaning."""
    assert type(got) is type(wanted) and got.get_seq_length() == wanted.get_seq_length()
    for ours, theirs in zip(got, wanted):
        ours, theirs = torch.stack(ours[:2]).cpu(), torch.stack(theirs[:2]).cpu()
        is_real = torch.ones(ours.shape[1], wanted.get_seq_length(), dtype=torch.bool)
        if mask is not None:
            is_real[:, : mask.shape[1]] = mask.bool().repeat_interleave(len(is_real) // len(mask), 0)
        assert_close(*(held * is_real[:, None, -held.shape[3] :, None] for held in (ours, theirs)))


def assert_same(got, wanted, mask=None):
    assert got.sequences.equal(wanted.sequences) and got.sequences.is_contiguous()
    assert got.streamed == wanted.streamed and got.generator.equal(wanted.generator)
    assert_same_cache(got.cache, wanted.cache, mask)


@contextlib.contextmanager
def counting():
    """The calls that took our loop, and the tokens that went from their ids to their logits in one native call."""
    counts = Counter()

    def counted(owner, method, name):
        own = getattr(owner, method)
        return mock.patch.object(owner, method, lambda *given: (counts.update([name]), own(*given))[1])

    with counted(generate, "_decode", "loops"), counted(Stretch, "advance", "native"):
        yield counts


def compare(plain, fast, ids, **settings):
    with counting() as counts:
        got = run(fast, ids, **copy.deepcopy(settings))
    assert_same(got, run(plain, ids, **copy.deepcopy(settings)), settings.get("attention_mask"))
    return counts


def checked_pair(family, **settings):
    """Both on the GPU, so that they draw from one generator. One sequence has passed every self-check."""
    plain = model(family, **settings)
    fast = engine_of(plain).module
    assert compare(plain.cuda(), fast, tokens(1, 4), max_new_tokens=5) == {"loops": 1, "native": 2}
    return plain, fast
