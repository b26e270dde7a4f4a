"""Reads and writes one layer's keys and values in any of transformers' caches that we can serve."""

from __future__ import annotations

from typing import Any

from ...messages import CompatError


def _dynamic(cache: Any) -> Any:
    is_plain = not getattr(cache, "offloading", False) and not any(getattr(cache, "is_sliding", ()))
    if type(cache).__name__ != "DynamicCache" or not is_plain:
        raise CompatError(
            f"DeepSpeed's kernels need a plain DynamicCache, not {type(cache).__name__}. Unset cache_implementation."
        )
    return cache


def read(past: Any, index: int) -> tuple[Any, Any]:
    if past is None or isinstance(past, (tuple, list)):
        return (past[0], past[1]) if past else (None, None)
    if not _dynamic(past).get_seq_length(index):
        return None, None
    if hasattr(past, "layers"):  # since transformers 4.54
        return past.layers[index].keys, past.layers[index].values
    return past.key_cache[index], past.value_cache[index]


def write(past: Any, index: int, keys: Any, values: Any) -> Any:
    """Returns what a block hands back as its `present`. The tensors are shared, not copied."""
    if past is None or isinstance(past, (tuple, list)):
        return keys, values
    if not past.get_seq_length(index):
        past.update(keys, values, index)  # sets the layer up
    if hasattr(past, "layers"):
        past.layers[index].keys, past.layers[index].values = keys, values
    else:
        past.key_cache[index], past.value_cache[index] = keys, values
        if index == 0:
            setattr(past, "_seen_tokens" if hasattr(past, "_seen_tokens") else "seen_tokens", keys.shape[2])
    return past
