"""The fused route: a body's `forward` that gives our kernels the calls that they serve, and the model the rest."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from ..builders.loading import OwnBuilder
from ..messages import CompatError, say
from . import sampling
from .bound import BoundMethod
from .families import family_of
from .kv_cache import is_dynamic
from .plan import Plan
from .precision import allowed_difference, difference
from .stack import Stack, Unsupported
from .step import Step, given_arguments, new_tokens
from .torch_steps import right_for_padding

ALLOWED_IN_FP32 = 0.002
LONG_TEXT = 640  # from about here, attention takes other kernels


class _Kind(NamedTuple):
    """Steps of one kind take the same kernels."""

    is_prompt: bool
    traits: tuple[object, ...]


def bodies_in(model: Any) -> list[Any]:
    return [module for module in model.modules() if family_of(module)] if isinstance(model, torch.nn.Module) else []


def fuse(model: Any) -> None:
    """Builds the kernels if need be, and says what will run."""
    for body in bodies_in(model):
        if not (forward := FusedForward.bind(body, "forward")):
            say(f"{type(body).__name__} runs its own code, as its forward has been replaced")
        elif forward.current_plan(body):
            say(f"{type(body).__name__} takes the fused route")
    for module, name in itertools.product(model.modules(), sampling.METHODS):
        sampling.FusedProcessors.bind(module, name)


def is_serving(body: Any) -> bool:
    """Whether the kernels have proved themselves on this body, and are in use."""
    forward = vars(body).get("forward")
    return isinstance(forward, FusedForward) and forward.is_proved


class FusedForward(BoundMethod):
    def __init__(self, body: Any, name: str) -> None:
        super().__init__(body, name)
        self._plan: Plan | None = None
        self._verdicts: dict[_Kind, type | None] = {}  # the form of cache that it returns, if we serve it

    @property
    def is_proved(self) -> bool:
        return not self.is_off and any(form and not kind.is_prompt for kind, form in self._verdicts.items())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        body = self.module
        if torch.compiler.is_compiling() or self.is_off:
            return type(body).forward(body, *args, **kwargs)  # in a form that torch.compile can follow
        own = self.__wrapped__
        given = given_arguments(body, args, kwargs)
        family, tokens = family_of(body), new_tokens(given)
        if not family or not tokens or (tokens > 1 and torch.is_grad_enabled()):
            return own(*args, **kwargs)
        try:
            step = Step(family, body, given)
            # A lone first token would prove nothing about positions.
            plan = self.current_plan(body) if step.past_tokens or tokens > 1 else None
            if plan:
                stack = step.check(plan)
                kind = _kind_of(step, plan, stack)
                if kind not in self._verdicts:
                    return self._prove(step, stack, kind, lambda: own(*args, **kwargs))
                if form := self._verdicts[kind]:
                    return step.run(stack, form)
        except Unsupported as reason:
            if tokens == 1:  # a prompt loses little
                self.say_once(f"a token runs on the model's own code, because {reason}")
        return own(*args, **kwargs)

    def current_plan(self, body: Any) -> Plan | None:
        plan, family = self._plan, family_of(body)
        if family and not (plan and plan.is_current(body)):
            try:
                self._plan = plan = Plan(OwnBuilder().load(), family, body)
            except CompatError as error:
                self.turn_off(f"the fused kernels are not available. {error}")
                return None
        return plan

    def _prove(self, step: Step, stack: Stack, kind: _Kind, own: Callable[[], Any]) -> Any:
        """Runs this kind of step both ways, and returns the model's own result."""
        try:
            ours, failure = step.rehearse(stack).float().cpu(), ""
        except Unsupported:
            raise
        except Exception as fault:
            ours, failure = None, repr(fault)
        with right_for_padding() if step.batch > 1 else nullcontext():
            result = own()  # if it raises too, the call was at fault
        if ours is None:
            self._give_up(kind, f"the fused kernels failed ({failure})")
            return result
        allowed = allowed_difference([stack.dtype, step.autocast], ALLOWED_IN_FP32)
        # A padding token's result has no meaning.
        real = slice(None) if step.mask is None else step.mask[:, -step.tokens :].bool().cpu()
        ours, theirs = ours[real], result[0].float().cpu()[real]
        if len(theirs) and theirs.isfinite().all():
            if (error := difference(ours, theirs)) <= allowed:
                self._verdicts[kind] = _form_of_cache(step.past, result[1])
            else:
                self._give_up(kind, f"a step on the fused kernels differs from its own by {error:.2g}")
        return result

    def _give_up(self, kind: _Kind, why: str) -> None:
        self._verdicts[kind] = None
        if kind.is_prompt:  # apps patch a prompt's mask, which says nothing against the next token
            self.say_once(f"a prompt runs on the model's own code, as {why}")
        else:
            self.turn_off(why)


def _form_of_cache(given: Any, returned: Any) -> type | None:
    """None unless we can answer as the model did. Some releases answer one form of cache with another."""
    if given is None:
        return type(returned) if type(returned) is tuple or is_dynamic(returned) else None
    is_same = type(returned) is tuple if type(given) in (tuple, list) else returned is given
    return type(returned) if is_same else None


def _kind_of(step: Step, plan: Plan, stack: Stack) -> _Kind:
    traits = plan.design, step.batch > 1, step.autocast, type(step.past)
    if step.tokens > 1:
        return _Kind(True, (*traits, step.past_tokens > 0, "attention_mask" in step.given, step.mask is None))
    return _Kind(False, (*traits, step.batch > stack.largest_own_batch, step.past_tokens > LONG_TEXT))
