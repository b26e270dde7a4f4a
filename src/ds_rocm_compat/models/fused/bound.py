"""A method of ours on one module of the user's. The module's class, and so its other instances, stay as they are."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from ... import hook
from ...messages import warn
from ..report import Route

VARIABLE = "DS_ROCM_COMPAT_FUSED"


def is_enabled() -> bool:
    return hook.is_enabled() and hook.is_on(VARIABLE)


def is_out_of_memory(error: Exception) -> bool:
    """In torch's allocator, in HIP, or in a BLAS library. It may pass, so it says nothing against the kernels."""
    return "out of memory" in str(error) or "ALLOC_FAILED" in str(error)


class BoundMethod:
    """It pickles and copies with no state, so a copy of the model runs the self-check anew."""

    def __init__(self, module: Any, name: str) -> None:
        # Weak, so that `del model` frees it at once. Whoever keeps just this method still has the module's contents.
        self._module: Callable[[], Any] = weakref.ref(module, functools.partial(_unbind, vars(module), name))
        self._class, self._contents, self._name = type(module), vars(module), name
        self.why_off = "" if is_enabled() else f"{VARIABLE} is off"
        self._said: set[str] = set()
        if not isinstance(self, (_Reducer, _Replicator)):
            _Reducer.bind(module, "__reduce_ex__")
            _Replicator.bind(module, "_replicate_for_data_parallel")

    @classmethod
    def bind(cls, module: Any, name: str) -> Any:
        """None if the module has no such method, or somebody else has replaced it."""
        if not hasattr(type(module), name):
            return None
        if getattr(module, name) == getattr(type(module), name).__get__(module):
            vars(module)[name] = cls(module, name)
        return getattr(module, name) if isinstance(getattr(module, name), cls) else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, self._name)

    @property
    def module(self) -> Any:
        if (module := self._module()) is None:
            module = object.__new__(self._class)
            vars(module).update(self._contents)
            self._module = lambda: module
        return module

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's own method, also for `inspect.signature`."""
        module = self.module
        own: Callable[..., Any] = getattr(type(module), self._name).__get__(module)
        return own

    def turn_off(self, why: str) -> None:
        self.why_off = why
        self.warn_once(str(Route(type(self.module).__name__, why)))

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)


def _unbind(contents: dict[str, Any], name: str, _: object) -> None:
    """Else the method and the contents of a module that is gone would keep each other alive."""
    contents.pop(name, None)


def _bound_in(state: dict[str, Any]) -> dict[str, type[BoundMethod]]:
    return {
        name: type(value) for name, value in state.items() if isinstance(value, BoundMethod) and value._name == name
    }


class _Reducer(BoundMethod):
    """Gives a copy methods of its own. `copy.copy` would give it ours, which run the original."""

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        make, arguments, state, *rest = self.__wrapped__(protocol)
        ours = _bound_in(state)
        return _with_methods, (make, arguments, ours), {name: state[name] for name in state if name not in ours}, *rest


def _with_methods(make: Callable[..., Any], arguments: tuple[Any, ...], methods: dict[str, type[BoundMethod]]) -> Any:
    module = make(*arguments)
    vars(module).update({name: kind(module, name) for name, kind in methods.items()})
    return module


class _Replicator(BoundMethod):
    """A replica of `DataParallel` lives for one call, so it runs the model's own code."""

    def __call__(self) -> Any:
        replica = self.__wrapped__()
        for name in _bound_in(vars(replica)):
            del vars(replica)[name]
        return replica
