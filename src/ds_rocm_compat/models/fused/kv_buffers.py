"""Keeps the caller's keys and values in buffers with room to grow, and hands out views of them.

A token is appended in place only for the one caller that brings the newest views; any other gets a copy.
So we change no view that another holds, and forks, crops and threads are right. The buffers go when their views go.

A DynamicCache also gets a copy if anybody else holds its tensors, who would else see later writes to it.
That cannot be told for tuples, as the caller always holds them.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..hf.kv_cache import KVCache, tokens_in
from ..precision import DTYPES
from ..unsupported import Unsupported, require
from .decoder import Decoder
from .spec import CacheGroup

# Spare room, and the buffer that is being filled anew, each take about this share of the weights' size.
SPARE_SHARE = 1 / 25
MOST_SPARE_TOKENS = 256


class _Newest(NamedTuple):
    groups: list[CacheGroup]
    decoder: Decoder
    made_for: tuple[object, ...]
    first_view: weakref.ref[Tensor]  # whose end removes this entry


_newest: dict[int, _Newest] = {}  # by the id of the first view


def _purpose(cache: KVCache, decoder: Decoder, batch: int) -> tuple[object, ...]:
    """Equal for the same use of the same views."""
    views = decoder.kernels.fingerprint_tensors(cache.tensors, type(cache.past) not in (tuple, list))
    return batch, decoder.device, decoder.cache_shapes, cache.limits, views


def no_tokens(decoder: Decoder, batch: int, dtype: torch.dtype) -> list[Tensor]:
    """Each layer's keys, or its values, before a sequence begins."""
    empty = functools.cache(lambda heads, size: torch.empty(batch, heads, 0, size, dtype=dtype, device=decoder.device))
    return [empty(*shape) for shape in decoder.cache_shapes]


def claim_room(cache: KVCache, decoder: Decoder, batch: int, count: int) -> list[CacheGroup]:
    """Buffers that hold the cache's tokens, and `count` free slots that nobody else will write."""
    require(len(cache.tensors) == 2 * len(decoder.cache_shapes), "its KV cache has another number of layers")
    require(type(cache.tensors[0]) is Tensor, "its KV cache does not hold plain tensors")
    newest = _newest.pop(id(cache.tensors[0]), None)
    continues = bool(newest and newest.made_for == _purpose(cache, decoder, batch))
    if newest and continues and all(end + count <= buffer.shape[3] for buffer, _, end in newest.groups):
        return newest.groups
    del newest
    # A caller who brings new tensors at every step has no use for spare room.
    return _move_to_new_buffers(cache, decoder, batch, count, with_spare_room=continues)


def reorder(cache: KVCache, sources: Tensor) -> None:
    """Gives each sequence the past of another, in place. Raises Unsupported unless that cannot show anywhere else."""
    newest = _newest.get(id(cache.tensors[0])) if cache.tensors else None
    if not newest or newest.made_for != _purpose(cache, newest.decoder, len(sources)):
        raise Unsupported("the cache does not hold the newest views, or not alone")
    for buffer, begin, end in newest.groups:
        slots = buffer[..., begin:end, :]
        slots.copy_(slots.index_select(1, sources.to(buffer.device)))


def limits_of(cache: KVCache, groups: Sequence[CacheGroup]) -> list[int | None]:
    """The most tokens that each group keeps."""
    first_layers = itertools.accumulate([group.buffer.shape[0] // 2 for group in groups[:-1]], initial=0)
    return [cache.limits[layer] for layer in first_layers]


def append_tokens(cache: KVCache, decoder: Decoder, groups: Sequence[CacheGroup], count: int) -> None:
    """Shows the caller the slots that the kernels wrote."""
    views: list[Tensor] = []
    grown = []
    for (buffer, begin, end), limit in zip(groups, limits_of(cache, groups)):
        grown.append(CacheGroup(buffer, begin if limit is None else max(begin, end + count - limit), end + count))
        views += _views(grown[-1], decoder.cache_shapes[0][1])
    cache.add_tokens(views, count)
    first_view = weakref.ref(views[0], functools.partial(_newest.pop, id(views[0])))
    _newest[id(views[0])] = _Newest(grown, decoder, _purpose(cache, decoder, groups[0].buffer.shape[1]), first_view)


def _slots(group: CacheGroup, head_size: int) -> Tensor:
    """The group's tensors, one after the other along the batch."""
    buffer, begin, end = group
    (count, batch, heads, _, _), strides = buffer.shape, buffer.stride()[1:]
    return buffer.as_strided((count * batch, heads, end - begin, head_size), strides, begin * strides[2])


def _views(group: CacheGroup, head_size: int) -> list[Tensor]:
    # Autograd need not link them, as none is ever written through another. That saves a third of the time.
    count, batch = group.buffer.shape[:2]
    return list(_slots(group, head_size).unsafe_split_with_sizes([batch] * count))


def _move_to_new_buffers(
    cache: KVCache, decoder: Decoder, batch: int, count: int, with_spare_room: bool
) -> list[CacheGroup]:
    """A few layers at a time, so that the old tensors go as the new ones come."""
    tokens = tokens_in(cache.past)
    dtypes = {
        tensor.dtype if type(tensor) is Tensor and tensor.device == decoder.device else None for tensor in cache.tensors
    }
    require(dtypes <= set(DTYPES), "its KV cache has an unsupported dtype, or is on another device")
    # Under autocast, rotary keys can be wider than their values.
    dtype: torch.dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    shapes = [
        (batch, heads, min(tokens, limit or tokens), size)
        for (heads, size), limit in zip(decoder.cache_shapes, cache.limits)
    ]
    fits = [tensor.shape for tensor in cache.tensors] == [shape for shape in shapes for _ in range(2)]
    require(fits, "its KV cache has another shape than the model and the batch")
    spare_elements = int(decoder.weight_bytes * SPARE_SHARE) // dtype.itemsize
    token_elements = 2 * batch * sum(heads * size for heads, size in decoder.cache_shapes)
    spare_tokens = min(spare_elements // token_elements, MOST_SPARE_TOKENS)
    groups, first, padded = [], 0, decoder.padded_head_size
    for ((_, heads, length, size), _), run in itertools.groupby(zip(shapes, cache.limits)):
        slots = length + count + with_spare_room * max(spare_tokens, length // 32)
        last = first + 2 * len(list(run))
        at_once = 2 * max(1, spare_elements // (2 * batch * heads * slots * padded))
        for start in range(first, last, at_once):
            end = min(start + at_once, last)
            # Zeros: the kernels read the padding, and a cache that is saved takes its whole buffer along.
            buffer = torch.zeros((end - start, batch, heads, slots, padded), dtype=dtype, device=decoder.device)
            groups.append(CacheGroup(buffer, 0, length))
            torch.cat(cache.tensors[start:end], out=_slots(groups[-1], size))
            if end < len(cache.tensors):
                cache.tensors[start:end] = _views(groups[-1], size)
                cache.store()
        first = last
    return groups
