"""The fused route: a body's `forward` that gives each next token to our kernels, and every other call to the model."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

from ..builders.loading import OwnBuilder
from ..messages import CompatError, say
from . import sampling
from .bound import BoundMethod
from .families import family_of
from .plan import Plan
from .precision import allowed_difference, difference
from .stack import Stack, Unsupported
from .step import Step, given_arguments, is_next_token

ALLOWED_IN_FP32 = 0.002
LONG_TEXT = 640  # from about here, attention takes other kernels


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
        self._verdicts: dict[tuple[object, ...], bool] = {}

    @property
    def is_proved(self) -> bool:
        return not self.is_off and any(self._verdicts.values())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        body = self.module
        if torch.compiler.is_compiling() or self.is_off:
            return type(body).forward(body, *args, **kwargs)  # in a form that torch.compile can follow
        own = self.__wrapped__
        given = given_arguments(body, args, kwargs)
        family = family_of(body)
        if not family or not is_next_token(given):
            return own(*args, **kwargs)
        try:
            step = Step(family, body, given)
            plan = self.current_plan(body) if step.past_tokens else None
            if plan:
                stack = step.check(plan)
                kind = (plan.design, *_kind_of(step, stack))
                if kind not in self._verdicts:
                    return self._prove(step, stack, kind, lambda: own(*args, **kwargs))
                if self._verdicts[kind]:
                    return step.run(stack)
        except Unsupported as reason:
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

    def _prove(self, step: Step, stack: Stack, kind: tuple[object, ...], own: Callable[[], Any]) -> Any:
        """Runs this kind of step both ways, and returns the model's own result."""
        try:
            ours, failure = step.rehearse(stack).float().cpu(), ""
        except Unsupported:
            raise
        except Exception as fault:
            ours, failure = None, repr(fault)
        result = own()  # if it raises too, the call was at fault
        if ours is None:
            self.turn_off(f"the fused kernels failed ({failure})")
            return result
        mask, past = step.given.get("attention_mask"), step.past
        allowed = allowed_difference([stack.dtype, step.autocast], ALLOWED_IN_FP32)
        real = slice(None) if mask is None else mask[:, -1].bool().cpu()  # a padding token's result has no meaning
        ours, theirs = ours[real], result[0].float().cpu()[real]
        if len(theirs) and theirs.isfinite().all():
            if not (error := difference(ours, theirs)) <= allowed:
                self.turn_off(f"a step on the fused kernels differs from its own by {error:.2g}")
            # Some releases answer one form of cache with another.
            self._verdicts[kind] = type(result[1]) is tuple if type(past) in (tuple, list) else result[1] is past
        return result


def _kind_of(step: Step, stack: Stack) -> tuple[object, ...]:
    """Steps of one kind take the same kernels."""
    batch = step.batch > 1, step.batch > stack.largest_own_batch
    return *batch, step.past_tokens > LONG_TEXT, step.autocast, type(step.past)
