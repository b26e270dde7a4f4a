"""Gives the usual logits processors to two kernels, for loops other than ours, such as beam search.

In torch they take as long as a whole fused forward.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...builders.loading import OwnBuilder
from . import scores as kernels
from .bound import BoundMethod, is_out_of_memory
from .rules import PENALTY, TEMPERATURE, TOP_K, TOP_P, kind_of

_HOME = "transformers.generation.logits_process"
# Before transformers 4.45, the second makes those that only sampling has.
METHODS = ("_get_logits_processor", "_get_logits_warper")


class FusedProcessors(BoundMethod):
    """Stands for a method that makes a list of processors."""

    def __init__(self, model: Any, name: str) -> None:
        super().__init__(model, name)
        self._checked: set[tuple[str, ...]] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        made = self.__wrapped__(*args, **kwargs)
        if self.why_off or (type(made).__module__, type(made).__name__) != (_HOME, "LogitsProcessorList"):
            return made
        faster = _list_class(made.__class__)(made)
        faster.process = functools.partial(self._process, _Runs())
        return faster

    def _process(self, runs: _Runs, processors: Sequence[Any], text: Tensor, scores: Tensor) -> Tensor:
        for run, group in runs.of(processors):
            if self.why_off or run[0] in ("", TOP_P) or not kernels.are_supported(text, scores):
                scores = _by_torch(group, text, scores)
            elif run in self._checked:
                scores = _by_kernels(group, text, scores)
            else:
                scores = self._self_check(run, group, text, scores)
        return scores

    def _self_check(self, run: tuple[str, ...], group: Sequence[Any], text: Tensor, scores: Tensor) -> Tensor:
        try:
            ours = _by_kernels(group, text, scores)
        except RuntimeError as error:  # the body's forward says why
            if not is_out_of_memory(error):
                self.why_off = str(error)
            return _by_torch(group, text, scores)
        theirs = _by_torch(group, text, scores)
        # Sorted, as torch leaves open which of two equal scores it drops.
        if torch.allclose(ours.sort()[0], theirs.sort()[0], equal_nan=True):
            self._checked.add(run)
        else:
            self.turn_off(f"the fused {' and '.join(run)} differ from transformers'")
        return theirs


class _Runs:
    """A list's processors in the runs that one kernel takes, each with their kinds. Kept while none of them changes."""

    def __init__(self) -> None:
        self._runs: list[tuple[tuple[str, ...], Sequence[Any]]] = []
        self._ids: list[int] = []
        self._ours: list[Any] = []
        self._settings: list[dict[str, Any]] = []

    def of(self, processors: Sequence[Any]) -> list[tuple[tuple[str, ...], Sequence[Any]]]:
        ids = [*map(id, processors)]
        if ids != self._ids or [*map(vars, self._ours)] != self._settings:
            position, kinds, runs = 0, [_kind_of(processor) for processor in processors], []
            while position < len(processors):
                pair = tuple(kinds[position : position + 2])
                run = pair if pair in ((PENALTY, TEMPERATURE), (TOP_K, TOP_P)) else pair[:1]
                runs.append((run, processors[position : position + len(run)]))
                position += len(run)
            self._runs, self._ids = runs, ids
            self._ours = [processor for processor, kind in zip(processors, kinds) if kind]
            self._settings = [dict(vars(processor)) for processor in self._ours]
        return self._runs


def _kind_of(processor: Any) -> str:
    kind = kind_of(processor)
    is_supported = kind in (PENALTY, TEMPERATURE, TOP_K, TOP_P) and vars(processor).get("prompt_ignore_length") is None
    return kind if is_supported else ""


def _by_torch(group: Sequence[Any], text: Tensor, scores: Tensor) -> Tensor:
    for processor in group:
        scores = processor(text, scores)
    return scores


def _by_kernels(group: Sequence[Any], text: Tensor, scores: Tensor) -> Tensor:
    given, module = vars(group[0]) | vars(group[-1]), OwnBuilder().load()
    if "top_k" in given:
        if given["top_k"] > kernels.largest_top(module):
            return _by_torch(group, text, scores)
        return kernels.keep_top(module, scores, given["top_k"], given.get("top_p"), given.get("min_tokens_to_keep", 1))
    return kernels.penalise(module, scores, text, given.get("penalty", 1), given.get("temperature", 1))


@functools.cache
def _list_class(base: Any) -> Any:
    """It holds the same processors, which `generate` may look at and change."""

    class Processors(base):  # type: ignore[misc]
        process: Callable[..., Tensor]

        def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
            if kwargs or "process" not in vars(self) or torch.compiler.is_compiling():
                return super().__call__(input_ids, scores, **kwargs)
            return self.process(self, input_ids, scores)

    return Processors
