"""Grows sequences on the GPU, a token at a time, from their logits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from ..precision import DTYPES
from .abi import abi_of, launch_on, stream_of
from .rules import Rules

SPARE_TOKENS = 1024
LARGEST_INT = 2**31 - 1


class Sampler:
    """`draw` only launches, and `tokens` has its result on the GPU. `wait` brings that to the host."""

    def __init__(self, kernels: ModuleType, rules: Rules, prompt: Tensor) -> None:
        self._kernels, self._abi, self.rules = kernels, abi_of(kernels), rules
        (self._batch, self.length), self._device = prompt.shape, prompt.device
        self._sequences, self._capacity = prompt, self.length
        self._report = prompt.new_zeros(2 * self._batch)
        self.tokens = self._report[: self._batch]
        self._stream, self._has_arrived = torch.cuda.current_stream(self._device), torch.cuda.Event()
        self._held: list[Tensor] = []
        processing = self._abi.Processing(
            penalty=rules.penalty,
            first_penalised=self._address_of(rules.first_penalised),
            shortest=min(rules.shortest, LARGEST_INT),
            temperature=rules.temperature,
            top_k=min(rules.top_k, LARGEST_INT),
            dropped_share=1 - rules.top_p,
            min_p=rules.min_p,
        )
        self._next = self._abi.NextToken(
            batch=self._batch,
            processing=processing,
            end_tokens=self._address_of(rules.end_tokens),
            end_count=len(rules.end_tokens),
            padding=rules.padding,
            report=self._report.data_ptr(),
            stream=stream_of(self._device),
        )

    @property
    def sequences(self) -> Tensor:
        return self._sequences[:, : self.length].contiguous()

    def draw(self, logits: Tensor, soft_cap: float = 0, noise: Tensor | None = None) -> None:
        """The noise is drawn as `torch.multinomial` draws it, so a seed gives the same tokens."""
        if logits.dtype not in DTYPES or logits.device != self._device or logits.stride(1) != 1:
            logits = logits.to(self._device, torch.float32).contiguous()
        step = self._next
        if logits.shape != (self._batch, step.vocabulary):
            self._make_workspace(logits)
        if self.length == self._capacity:
            self._make_room()
        if self.rules.samples:
            self._noise.exponential_() if noise is None else self._noise.copy_(noise)
        step.logits.data, step.logits.type = logits.data_ptr(), self._abi.types[logits.dtype]
        step.logit_stride, step.soft_cap, step.length = logits.stride(0), soft_cap, self.length
        launch_on(self._device, self._kernels.choose, step)
        self.length += 1
        self._on_host = self._report.to("cpu", non_blocking=True)
        self._has_arrived.record(self._stream)

    def wait(self) -> tuple[list[int], bool]:
        """The tokens, and whether every sequence has had an end token."""
        self._has_arrived.synchronize()
        report, constants = self._on_host.tolist(), self._abi.constants
        tokens, progress = report[: self._batch], report[self._batch :]
        if constants["Progress::NotANumber"] in progress:
            raise RuntimeError("The probabilities of the next token hold `nan` or `inf`, so none can be drawn.")
        return tokens, constants["Progress::Going"] not in progress

    def _address_of(self, numbers: Sequence[int]) -> int:
        if not numbers:
            return 0
        self._held.append(torch.tensor(numbers, dtype=torch.int64, device=self._device))
        return int(self._held[-1].data_ptr())

    def _make_workspace(self, logits: Tensor) -> None:
        if logits.dim() != 2 or len(logits) != self._batch or not logits.numel():
            raise RuntimeError(f"The model gave logits of {list(logits.shape)} for {self._batch} sequences.")
        step = self._next
        step.vocabulary = logits.shape[1]
        if self.rules.samples:
            self._noise = torch.empty(logits.shape, dtype=torch.float32, device=self._device)
            step.noise = self._noise.data_ptr()
        self._workspace = torch.empty(self._kernels.choice_floats(step), dtype=torch.float32, device=self._device)
        step.workspace = self._workspace.data_ptr()

    def _make_room(self) -> None:
        """Exactly as much as is left, if that is little."""
        self._capacity += math.ceil(min(max(self.rules.longest - self.length, 1), self.length + SPARE_TOKENS))
        grown = self._sequences.new_empty(self._batch, self._capacity)
        grown[:, : self.length] = self._sequences
        self._sequences = grown
        self._next.sequences, self._next.sequence_stride = grown.data_ptr(), self._capacity
