"""Reorders a KV cache for beam search in its buffers. transformers would launch a kernel for each of its tensors."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import Tensor

from ..hf.generation import has_library_method
from ..hf.kv_cache import KVCache, is_dynamic
from ..unsupported import Unsupported
from . import kv_buffers
from .bound import BoundMethod

METHOD = "_reorder_cache"  # which beam search prefers to the cache's own, if a model has it


def bind_reordering(model: Any) -> None:
    if hasattr(model, "_beam_search") and not hasattr(model, METHOD):
        vars(model)[METHOD] = FusedReordering(model, METHOD)


class FusedReordering(BoundMethod):
    def __call__(self, past: Any, sources: Tensor) -> Any:
        if not self.why_off and is_dynamic(past) and _reorders_plainly(past):
            with contextlib.suppress(Unsupported):
                kv_buffers.reorder(KVCache(past), sources)
                return past
        past.reorder_cache(sources)
        return past


def _reorders_plainly(past: Any) -> bool:
    layers = getattr(past, "layers", ())
    one_of_each = {type(layer): layer for layer in layers}.values()
    is_patched = any("reorder_cache" in vars(layer) for layer in layers)
    return not is_patched and all(has_library_method(each, "reorder_cache") for each in (past, *one_of_each))
