"""The caller's keys and values, in whichever of transformers' forms they come."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..unsupported import Unsupported, require
from .library_code import CACHE_METHODS

_DYNAMIC_CACHE = "transformers.cache_utils", "DynamicCache"
_LAYER_TYPES = {"DynamicLayer", "DynamicSlidingWindowLayer"}
_USE_DYNAMIC = "unset `cache_implementation`, or pass a plain DynamicCache"
_PATCHED = "a method of its KV cache has been replaced; undo that patch"
_COUNTERS = ("seen_tokens", "_seen_tokens")


def is_dynamic(past: Any) -> bool:
    return (type(past).__module__, type(past).__name__) == _DYNAMIC_CACHE


def tokens_in(past: Any) -> int:
    """How many the sequence has had, also those that have left a window."""
    if past is None or type(past) in (tuple, list):
        keys: Any = past[0][0] if past and past[0] else None
        return int(keys.shape[2]) if type(keys) is Tensor and keys.dim() == 4 else 0
    if not is_dynamic(past):
        raise Unsupported(f"its KV cache is a {type(past).__name__}; {_USE_DYNAMIC}")
    require(CACHE_METHODS.isdisjoint(vars(past)), _PATCHED)
    return int(past.get_seq_length())


def new_cache(form: Any, config: Any) -> Any:
    """As a body makes one for a caller who brings none."""
    return form(config=config) if form is not tuple and _takes_config(form) else form()


@functools.cache
def _takes_config(form: Any) -> bool:
    return "config" in inspect.signature(form).parameters


def with_layers(empty_cache: Any, no_tokens: Sequence[Tensor]) -> Any:
    """Has a cache set up its layers, given each one's keys of length 0."""
    if type(empty_cache) in (tuple, list):
        return tuple(zip(no_tokens, no_tokens))
    for layer, keys in enumerate(no_tokens):
        empty_cache.update(keys, keys, layer)
    return empty_cache


class KVCache:
    """`tensors` are the keys and values of each layer in turn. A sliding layer keeps at most its `limits` tokens."""

    tensors: list[Tensor]
    limits: Sequence[int | None]

    def __init__(self, past: Any) -> None:
        self.past = past
        self._layers, self._sliding = None, []
        if type(past) in (tuple, list):
            require(
                all(type(pair) in (tuple, list) and len(pair) == 2 for pair in past),
                "its KV cache is not a pair of keys and values for each layer",
            )
            self.tensors = [tensor for pair in past for tensor in pair]
        elif "layers" not in (state := vars(past)):  # before transformers 4.54
            self.tensors = [tensor for pair in zip(past.key_cache, past.value_cache) for tensor in pair]
        else:
            self._layers = layers = past.layers
            kinds = {kind.__name__ for kind in set(map(type, layers))}
            is_plain = kinds <= _LAYER_TYPES and not state.get("offloading") and not state.get("cache_processor")
            require(is_plain, f"its KV cache is offloaded, or has special layers; {_USE_DYNAMIC}")
            require(CACHE_METHODS.isdisjoint(set().union(*map(vars, layers))), _PATCHED)
            self.tensors = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
            self._sliding = [layer for layer in layers if layer.is_sliding] if kinds != {"DynamicLayer"} else []
        self.limits = [None] * (len(self.tensors) // 2)
        if self._sliding:
            self.limits = [layer.sliding_window - 1 if layer.is_sliding else None for layer in past.layers]
            is_plain = not any(vars(layer).get("record_past") or layer.sliding_window < 2 for layer in self._sliding)
            require(is_plain, "its KV cache keeps more than the sliding window, as for an assistant model")

    def store(self) -> None:
        """Puts `tensors` in the caller's cache. Tuples are theirs for good."""
        keys, values = self.tensors[::2], self.tensors[1::2]
        if type(self.past) in (tuple, list):
            self.past = tuple(zip(keys, values))
        elif self._layers is None:
            self.past.key_cache[:], self.past.value_cache[:] = keys, values
        else:
            for layer, its_keys, its_values in zip(self._layers, keys, values):
                layer.keys, layer.values = its_keys, its_values

    def add_tokens(self, tensors: list[Tensor], count: int) -> None:
        self.tensors = tensors
        self.store()
        for layer in self._sliding:
            layer.cumulative_length += count
        state = getattr(self.past, "__dict__", {})
        for name in _COUNTERS:
            if name in state:
                state[name] += count
