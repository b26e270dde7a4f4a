"""A method of ours on one module of the user's. The module's class, and so its other instances, stay as they are."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from .. import hook
from ..messages import say

VARIABLE = "DS_ROCM_COMPAT_FUSED"


def is_enabled() -> bool:
    return hook.is_enabled() and hook.is_on(VARIABLE)


class BoundMethod:
    """It pickles and copies with no state, so a copy of the model proves the kernels anew."""

    def __init__(self, module: Any, name: str) -> None:
        self._module, self._name = weakref.ref(module), name  # weak, so that `del model` frees it at once
        self.is_off = not is_enabled()
        self._said: set[str] = set()

    @classmethod
    def bind(cls, module: Any, name: str) -> Any:
        """None if the module has no such method, or somebody else has replaced it."""
        if not hasattr(type(module), name):
            return None
        if getattr(module, name) == getattr(type(module), name).__get__(module):
            setattr(module, name, cls(module, name))
        return getattr(module, name) if isinstance(getattr(module, name), cls) else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, self._name)

    @property
    def module(self) -> Any:
        if (module := self._module()) is None:
            raise ReferenceError(f"This is the {self._name} of a model that has been deleted.")
        return module

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's own method, also for `inspect.signature`."""
        module = self.module
        own: Callable[..., Any] = getattr(type(module), self._name).__get__(module)
        return own

    def turn_off(self, why: str) -> None:
        self.is_off = True
        self.say_once(f"{type(self.module).__name__} runs its own code, as {why}")

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(message)
