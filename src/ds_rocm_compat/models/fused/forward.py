"""A body's `forward` that gives our kernels the calls that they support, and the model the rest."""

from __future__ import annotations

import enum
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from ...builders.loading import OwnBuilder
from ...messages import CompatError, say
from ..hf.kv_cache import is_dynamic
from ..precision import allowed_difference, difference
from ..ranks import lowest
from ..report import Route
from ..unsupported import Unsupported, require
from .bound import BoundMethod, is_out_of_memory
from .call import SPLIT_ELSEWHERE, Call, given_arguments, new_tokens
from .families import family_of
from .prefill import right_for_padding
from .snapshot import Snapshot

ALLOWED_IN_FP32 = 0.002
ANOTHER_RANK = "another rank cannot use the kernels; see its log"
PLEASE_REPORT = "please report this, with the output of `ds-rocm-compat verify`"


class _Kind(NamedTuple):
    """Calls of one kind run the same kernels, on the same model."""

    is_prompt: bool
    traits: tuple[object, ...]


class _Readiness(enum.IntEnum):
    """For one call. Ranks that took different routes would round differently, and so might draw different tokens."""

    OWN_CODE = 0
    UNCHECKED = 1
    CHECKED = 2


def bodies_in(model: Any) -> list[Any]:
    return [module for module in model.modules() if family_of(module)] if isinstance(model, torch.nn.Module) else []


def is_serving(body: Any) -> bool:
    """Whether the kernels have passed the self-check on this body, and are in use."""
    forward = vars(body).get("forward")
    return isinstance(forward, FusedForward) and forward.is_checked


class FusedForward(BoundMethod):
    def __init__(self, body: Any, name: str) -> None:
        super().__init__(body, name)
        self._snapshot: Snapshot | None = None
        self._verdicts: dict[_Kind, type | None] = {}  # the form of cache that it returns, if we support it
        self._is_announced = False
        self.ranks: Any = None  # the process group over which the body is split

    @property
    def is_checked(self) -> bool:
        return not self.why_off and any(form and not kind.is_prompt for kind, form in self._verdicts.items())

    def route(self) -> Route:
        snapshot = None if self.why_off else self._current_snapshot(self.module)
        reason = snapshot.rejection if snapshot else self.why_off
        if snapshot and snapshot.decoder and snapshot.decoder.is_split and self.ranks is None:
            reason = SPLIT_ELSEWHERE
        return Route(type(self.module).__name__, reason)

    def announce(self, reason: str = "") -> None:
        route = Route(type(self.module).__name__, reason)
        if reason:
            self.warn_once(str(route))
        elif not self._is_announced:
            self._is_announced = True
            say(str(route))

    def usable_snapshot(self) -> Snapshot:
        """Raises Unsupported if the kernels cannot run the body as it is now."""
        snapshot = None if self.why_off else self._current_snapshot(self.module)
        if not (snapshot and snapshot.decoder):
            raise Unsupported(snapshot.rejection if snapshot else self.why_off)
        return snapshot

    def checked_kind(self, call: Call) -> _Kind:
        """Raises Unsupported unless such a call has passed the self-check."""
        kind = _kind_of(call)
        require(not self.why_off and self._verdicts.get(kind), "it has not passed the self-check")
        return kind

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        body = self.module
        if torch.compiler.is_compiling() or (self.why_off and self.ranks is None):
            return type(body).forward(body, *args, **kwargs)  # in a form that torch.compile can follow
        own = self.__wrapped__
        given = given_arguments(body, args, kwargs)
        tokens = new_tokens(given)
        try:
            call, kind, readiness = self._agreed_call(body, given, tokens)
            if call and kind and readiness == _Readiness.CHECKED and (form := self._verdicts[kind]):
                return call.run(form)
            if call and kind and readiness == _Readiness.UNCHECKED:
                return self._self_check(call, kind, lambda: own(*args, **kwargs))
        except Unsupported as reason:
            if tokens == 1:  # a prompt loses little
                self.announce(str(reason))
        return own(*args, **kwargs)

    def _agreed_call(self, body: Any, given: dict[str, Any], tokens: int) -> tuple[Call | None, _Kind | None, int]:
        """Whatever becomes of this rank's call, it takes part in the one vote."""
        call, kind, readiness = None, None, _Readiness.OWN_CODE
        try:
            if tokens and not self.why_off and not (tokens > 1 and torch.is_grad_enabled()):
                call = Call(body, given, self.ranks)
                # A lone first token would show nothing about positions.
                if (call.past_tokens or tokens > 1) and (snapshot := self._current_snapshot(body)):
                    call.check(snapshot)
                    if (kind := _kind_of(call)) not in self._verdicts:
                        readiness = _Readiness.UNCHECKED
                    elif self._verdicts[kind]:
                        readiness = _Readiness.CHECKED
        finally:
            can_vote = self.ranks is not None and not torch.cuda.is_current_stream_capturing()
            agreed = lowest(self.ranks, readiness) if can_vote else readiness
        require(agreed or not readiness, ANOTHER_RANK)
        return call, kind, agreed

    def _current_snapshot(self, body: Any) -> Snapshot | None:
        if not (self._snapshot and self._snapshot.is_current(body)):
            family = family_of(body)
            try:
                self._snapshot = Snapshot(OwnBuilder().load(), family, body) if family else None
            except CompatError as error:
                self.turn_off(f"the fused kernels are not available. {error}")
                return None
        return self._snapshot

    def _self_check(self, call: Call, kind: _Kind, own: Callable[[], Any]) -> Any:
        """Holds the kernels to fp64, and their result to the model's own, which it returns."""
        ours, fault = self._rehearse(call)
        with right_for_padding() if call.batch > 1 else nullcontext():
            result = own()  # if it raises too, the call was at fault
        if ours is None or fault:
            self._give_up(kind, fault)
            return result
        allowed = allowed_difference([call.decoder.dtype, call.autocast], ALLOWED_IN_FP32)
        # A padding token's result has no meaning.
        real = slice(None) if call.mask is None else call.mask[:, -call.tokens :].bool().cpu()
        ours, theirs = ours[real], result[0].float().cpu()[real]
        if len(theirs) and theirs.isfinite().all():
            if (gap := difference(ours, theirs)) <= allowed:
                self._verdicts[kind] = _form_of_cache(call.past, result[1])
                if self.is_checked:
                    self.announce()
            else:
                self._give_up(
                    kind,
                    f"the kernels' result differs from its own by {gap:.2g}; undo any patch to the model or to torch",
                )
        return result

    def _rehearse(self, call: Call) -> tuple[Any, str]:
        """Our result, or else what went wrong. Each rank first tries alone, so that none waits for one that fails."""
        ours, fault = None, ""
        try:
            ours, wrong_part = call.rehearse()
            fault = wrong_part and f"the kernels computed {wrong_part} wrongly; {PLEASE_REPORT}"
        except Unsupported:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise Unsupported("the GPU had no memory for the self-check; the next call tries again") from None
            fault = f"the kernels failed with {error!r}; {PLEASE_REPORT}"
        finally:
            have_all_passed = lowest(self.ranks, ours is not None and not fault)
        if self.ranks is None or fault:
            return ours, fault
        require(have_all_passed, ANOTHER_RANK)
        return call.rehearse_with_all_ranks(), ""

    def _give_up(self, kind: _Kind, why: str) -> None:
        self._verdicts[kind] = None
        if kind.is_prompt:  # some releases get a prompt's mask wrong, which says nothing against the next token
            self.warn_once(f"{type(self.module).__name__} runs prompts like this one on its own code, because {why}")
        else:
            self.turn_off(why)


def _form_of_cache(given: Any, returned: Any) -> type | None:
    """None unless we can answer as the model did. Some releases answer one form of cache with another."""
    if given is None:
        return type(returned) if type(returned) is tuple or is_dynamic(returned) else None
    is_same = type(returned) is tuple if type(given) in (tuple, list) else returned is given
    return type(returned) if is_same else None


def _kind_of(call: Call) -> _Kind:
    variants = call.decoder.variants(call.batch, call.tokens, call.past_tokens)
    traits = call.snapshot.design, variants, call.batch > 1, call.autocast, type(call.past)
    if call.tokens > 1:
        return _Kind(
            True, (*traits, call.is_prefill, call.past_tokens > 0, "attention_mask" in call.given, call.mask is None)
        )
    return _Kind(False, traits)
