"""Holds one real call of the kernels to fp64: each branch of each layer, for a few of its tokens.

A branch is computed from the kernels' own input to it, so errors do not add up, and a fault cannot hide among the
other branches. It is computed twice, the second time with the roundings of the call's dtype. Their difference shows
how far rounding may take a right result: in some trained layers, that is far.
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..precision import difference, fp32_matmuls_are_rounded
from . import reference
from .decoder import Decoder, Inputs, Trace
from .spec import Angles, Attention, Layer, Linear, Matrix, Norm, branches_of

ROWS = 4
ROUNDINGS = 4  # allowed: so many epsilons, as in `verify`, and so many times the effect of rounding
LEAST_TOLERANCE = 1e-3  # sums in fp32 collect more than their epsilon


class Finding(NamedTuple):
    result: Tensor  # the last hidden state
    fault: str  # empty if there is none


def run_and_check(decoder: Decoder, layers: Sequence[Layer], final_norm: Norm | None, inputs: Inputs) -> Finding:
    batch, tokens, width = inputs.hidden.shape
    last = batch * tokens - 1
    rows = [*random.Random(0).sample(range(last), min(last, ROWS - 1)), last]
    branches = [(index, branch) for index, layer in enumerate(layers) for branch in branches_of(layer)]
    trace = Trace(rows, torch.empty(len(branches), len(rows), width, dtype=torch.float32, device=decoder.device))
    (result,) = decoder.run(inputs, trace=trace)

    with torch.autocast("cuda", enabled=False):
        check = _Check(decoder, inputs, rows)
        before = inputs.hidden.flatten(0, 1)[rows].double()
        for (index, branch), after in zip(branches, trace.states.double()):
            check.branch(index, branch, before, after)
            before = after
        wanted = reference.normed(final_norm if decoder.norms_the_result(inputs.autocast) else None, before)
        check.compare("the last hidden state", result.flatten(0, 1)[rows], wanted.expand(2, -1, -1), result.dtype)
        return Finding(result, check.first_fault())


def logits_agree(ours: Tensor, theirs: Tensor) -> bool:
    """Both come from the same kernels for the layers, so only the roundings of the final norm and the head differ."""
    dtype = torch.float16 if ours.dtype == torch.float32 and fp32_matmuls_are_rounded() else ours.dtype
    return ours.shape == theirs.shape and difference(ours, theirs) <= _tolerance(dtype)


def product_agrees(result: Tensor, x: Tensor, matrix: Matrix) -> bool:
    """For the first and the last row of one matmul."""
    dtype = torch.bfloat16 if x.dtype == torch.float32 else x.dtype  # which allows for TF32
    with torch.autocast("cuda", enabled=False), torch.no_grad():
        wanted = reference.branch_result([Linear([matrix])], x[[0, -1]].double(), lambda _, qkv: qkv)
        return not wanted.to(x.dtype).isfinite().all() or difference(result[[0, -1]], wanted) <= _tolerance(dtype)


def _tolerance(dtype: torch.dtype) -> float:
    return float(max(ROUNDINGS * torch.finfo(dtype).eps, LEAST_TOLERANCE))


def _lengths(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=-1)


def _cached_layers(inputs: Inputs, tokens: int, head_size: int) -> Iterator[Tensor]:
    """As [keys or values, batch, heads, slots, head size]."""
    for buffer, begin, end in inputs.context.cache:
        yield from buffer[..., begin : end + tokens, :head_size].split(2)


class _Check:
    """A reference is a pair along the first dimension: exact, and rounded."""

    def __init__(self, decoder: Decoder, inputs: Inputs, rows: Sequence[int]) -> None:
        batch, self._tokens = inputs.hidden.shape[:2]
        self._inputs, self._places = inputs, [divmod(row, self._tokens) for row in rows]
        self._cache = list(_cached_layers(inputs, self._tokens, decoder.cache_shapes[0][1]))
        self._angles = [
            Angles(*(table.expand(batch, -1, -1).flatten(0, 1)[rows, None] for table in reference.angles_of(rope)))
            for rope in inputs.context.ropes
        ]
        self._dtype = torch.float32  # our GEMV rounds to nothing shorter
        if decoder.formats:
            self._dtype = torch.float16  # but on integer weights, to 16 bits
        if decoder.is_split or decoder.uses_blas(batch, self._tokens, inputs.context.past_tokens):
            self._dtype = inputs.autocast or decoder.dtype
            if self._dtype == torch.float32 and fp32_matmuls_are_rounded():
                self._dtype = torch.bfloat16  # which has the range of TF32
        self._verdicts: list[tuple[str, Tensor]] = []

    def branch(self, layer: int, steps: Layer, before: Tensor, after: Tensor) -> None:
        wanted = reference.branch_result(
            steps, before.expand(2, -1, -1), lambda step, qkv: self._attend(layer, step, qkv), self._rounded
        )
        name = "attention" if any(isinstance(step, Attention) for step in steps) else "MLP"
        stream_rounding = torch.finfo(torch.float32).eps * _lengths(after).nan_to_num(0, 0)
        self.compare(f"the {name} of layer {layer}", after - before, wanted, self._dtype, stream_rounding)

    def _rounded(self, pair: Tensor) -> Tensor:
        return torch.stack([pair[0], pair[1].to(self._dtype).double()])

    def _attend(self, layer: int, step: Attention, qkv: Tensor) -> Tensor:
        """On the keys and values that the kernels stored, which it checks too."""
        angles = Angles(*(table.repeat(2, 1, 1) for table in self._angles[step.rope])) if self._angles else None
        heads = reference.heads_of(step, qkv.flatten(0, 1)[:, None], angles)
        queries, keys, values = (part.unflatten(0, (2, -1)) for part in heads)
        queries, cache, mask = self._rounded(queries), self._cache[layer], self._inputs.context.mask
        results, stored = [], []
        for row, (sequence, token) in enumerate(self._places):
            length, end = cache.shape[3] - self._tokens + token + 1, self._inputs.context.past_tokens + token + 1
            seen = cache[:, sequence, None, :, :length].double()
            visible = None if mask is None else mask[sequence, None, end - length : end]
            results.append(
                torch.cat(
                    [reference.attended(step, query[None], seen[0], seen[1], visible) for query in queries[:, row]]
                )
            )
            stored.append(cache[:, sequence, :, length - 1].flatten(1))
        coarser = max(cache.dtype, self._dtype, key=lambda dtype: torch.finfo(dtype).eps)
        for name, got, wanted in zip(("keys", "values"), torch.stack(stored, 1), (keys, values)):
            self.compare(f"the {name} of layer {layer}", got, wanted.flatten(2), coarser)
        return torch.cat(results, 1)

    def compare(self, name: str, got: Tensor, wanted: Tensor, dtype: torch.dtype, noise: Tensor | float = 0) -> None:
        exact, rounded = wanted
        allowed = _tolerance(dtype) * _lengths(exact) + ROUNDINGS * (_lengths(rounded - exact) + noise)
        # A reference is NaN for padding that sees no key, and infinite where the dtype overflows.
        is_wrong = ~(_lengths(got - exact) <= allowed) & allowed.isfinite() & exact.to(dtype).isfinite().all(-1)
        self._verdicts.append((name, is_wrong.any()))

    def first_fault(self) -> str:
        names, are_wrong = zip(*self._verdicts)
        return next((name for name, is_wrong in zip(names, torch.stack(are_wrong).tolist()) if is_wrong), "")
