"""Whether a module runs the code that transformers and torch came with, or an app's."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from ..gradients import input_without_backward

HUB_KERNELS = "kernels."  # where it is installed, transformers has it wrap the attention and the rotation
LIBRARIES = ("torch.nn.modules.", "transformers.")
# The packages whose functions a model's code calls.
PACKAGES = {
    "builtins",
    "collections",
    "contextlib",
    "copy",
    "flash_attn",
    "functools",
    "kernels",
    "torch",
    "transformers",
    "typing",
}
# The modules of transformers that decide a model's results, and whose functions are therefore followed.
FOLLOWED = tuple(
    f"transformers.{name}"
    for name in "models. activations cache_utils masking_utils modeling_attn_mask_utils".split()
    + ["integrations.sdpa_attention"]
)
CACHE_CLASSES = ("DynamicCache", "DynamicLayer", "DynamicSlidingWindowLayer")
CACHE_METHODS = frozenset(("update", "get_seq_length", "get_mask_sizes"))


def is_one_of(module: Any, names: Collection[str]) -> bool:
    return type(module).__name__ in names and type(module).__module__.startswith(LIBRARIES)


def runs_its_own_code(module: nn.Module) -> bool:
    # Asking for hidden states leaves transformers' hooks behind, or the module's own method as an attribute.
    own = type(module).forward
    hooks = [hook for hook in module._forward_hooks.values() if not _is_recording_hook(hook)]
    hooks += [hook for hook in module._forward_pre_hooks.values() if hook is not input_without_backward]
    return not hooks and is_library_code(own) and module.forward == own.__get__(module)


def _is_recording_hook(hook: Any) -> bool:
    return getattr(hook, "__name__", "") == "output_capturing_hook" and hook.__module__.startswith("transformers.")


def _home_of(function: Any) -> str:
    """By its globals: `functools.wraps` copies `__module__`."""
    home: str = getattr(function, "__globals__", {}).get("__name__", "")
    return home


def is_library_code(function: Any) -> bool:
    home = _home_of(function)
    if hasattr(function, "__wrapped__"):
        return home.startswith(("torch.", "transformers.", HUB_KERNELS)) and is_library_code(function.__wrapped__)
    return home.startswith(LIBRARIES)


def _wrappings(function: Any) -> Iterator[Any]:
    """A callable, and each one that it wraps."""
    while function is not None:
        yield function
        if isinstance(function, functools.partial):
            function = function.func
        elif isinstance(function, nn.Module) and _home_of(type(function).forward).startswith(HUB_KERNELS):
            function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
        else:
            function = function.__func__ if inspect.ismethod(function) else getattr(function, "__wrapped__", None)


def is_foreign(function: Any) -> bool:
    homes = (_home_of(each) or type(each).__module__ for each in _wrappings(function))
    return any(home.partition(".")[0] not in PACKAGES for home in homes)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


class ReachedCode:
    """The functions that some classes reach by name: globals, methods, and entries in the tables of attention."""

    def __init__(self, implementation: str) -> None:
        self.names: set[str] = set()  # all that this code reads, attributes too
        self._implementation = implementation
        self._owners: list[Any] = []
        self._attributes: list[str] = []
        self._tables: dict[int, Mapping[str, Any]] = {}
        self._replaced: dict[type, list[str]] = {}

    def functions(self) -> list[Any]:
        """As they are now. This is quick enough for each token."""
        entries = [table.get(self._implementation) for table in self._tables.values()]
        return [*map(getattr, self._owners, self._attributes, itertools.repeat(None)), *entries]

    def watch(self, owner: Any, name: str) -> None:
        if (owner, name) not in zip(self._owners, self._attributes):
            self._owners.append(owner)
            self._attributes.append(name)

    def replaced_in(self, kind: type, methods: Collection[str] = ("__call__", "forward")) -> list[str]:
        """Adds a class, and names the functions that it reaches and that are an app's."""
        if kind not in self._replaced:
            own = {name for base in kind.__mro__ if base.__module__.startswith(FOLLOWED) for name in vars(base)}
            seen: set[tuple[int, str]] = set()
            self._replaced[kind] = [found for name in methods for found in self._visit(kind, name, kind, own, seen)]
        return self._replaced[kind]

    def replaced_in_caches(self) -> list[str]:
        caches = sys.modules.get("transformers.cache_utils")
        kinds = [getattr(caches, name) for name in CACHE_CLASSES if hasattr(caches, name)]
        return [found for kind in kinds for found in self.replaced_in(kind, CACHE_METHODS)]

    def _visit(self, owner: Any, name: str, kind: type, methods: set[str], seen: set[tuple[int, str]]) -> Iterator[str]:
        if (id(owner), name) in seen:
            return
        seen.add((id(owner), name))
        value, title = getattr(owner, name, None), f"{owner.__name__}.{name}"
        if isinstance(value, Mapping) and name.endswith("ATTENTION_FUNCTIONS"):
            self._tables[id(value)] = value
            value, title = value.get(self._implementation), f"the attention function {self._implementation!r}"
        elif not callable(value) or isinstance(value, type) or name.lstrip("_").startswith("is_"):
            return  # apps patch tests such as `is_flash_attn_2_available`, which only choose among the library's paths
        self.watch(owner, name)
        if is_foreign(value):
            yield title
            return
        for function in _wrappings(value):
            if isinstance(function, FunctionType) and _home_of(function).startswith(FOLLOWED):
                names = _names_in(function.__code__)
                self.names |= names
                for each in sorted(names & function.__globals__.keys()):
                    yield from self._visit(sys.modules[_home_of(function)], each, kind, methods, seen)
                for each in sorted(names & methods):
                    yield from self._visit(kind, each, kind, methods, seen)

    def replaced_on(self, module: Any) -> list[str]:
        """Its own attributes that this code calls, and that are an app's functions."""
        state = vars(module)
        called = [name for name in state.keys() & self.names if name != "forward" and callable(state[name])]
        return [f"{type(module).__name__}.{name}" for name in called if is_foreign(state[name])]
