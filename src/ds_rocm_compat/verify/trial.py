"""One run of one case: its random inputs, its call on the GPU, and its comparison."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# In units of the dtype's epsilon. Kernels sum in fp32: its own sums collect error, while the
# 16-bit types see little more than a few roundings.
ALLOWED_EPSILONS = {"fp32": 256, "fp16": 4, "bf16": 4}
NONE = torch.empty(1)  # how DeepSpeed passes an absent tensor


class Mismatch(Exception):
    pass


class Trial:
    """Inputs and references are float64 tensors on the CPU, whose values the dtype holds exactly."""

    def __init__(self, module: ModuleType, function: str, dtype: str, seed: int) -> None:
        self.module, self.function, self.dtype_name = module, function, dtype
        self.dtype = DTYPES.get(dtype, torch.float32)
        self.tolerance: float = ALLOWED_EPSILONS.get(dtype, 0) * torch.finfo(self.dtype).eps
        self.worst_error = 0.0
        self.checks = 0
        self.generator = torch.Generator().manual_seed(seed)
        self._twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def rounded(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self.dtype).double()

    def random(self, *shape: int, scale: float = 1.0, mean: float = 0.0) -> torch.Tensor:
        return self.rounded(torch.randn(shape, generator=self.generator) * scale + mean)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int8) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=self.generator).to(dtype)

    def unwritten(self, *shape: int) -> torch.Tensor:
        return torch.full(shape, math.nan, dtype=torch.float64)

    def gpu(self, value: Any) -> Any:
        """A tensor's twin on the GPU: the same one each time, so that it shows what a call wrote."""
        if isinstance(value, list):
            return [self.gpu(item) for item in value]
        if not isinstance(value, torch.Tensor) or value is NONE or value.is_cuda:
            return value
        if id(value) not in self._twins:
            dtype = self.dtype if value.dtype == torch.float64 else value.dtype
            self._twins[id(value)] = value, value.to(dtype).cuda()
        return self._twins[id(value)][1]

    def call(self, *arguments: Any, function: str = "") -> Any:
        return getattr(self.module, function or self.function)(*map(self.gpu, arguments))

    def expect(self, actual: torch.Tensor, expected: torch.Tensor, slack: float = 1.0) -> None:
        """Errors count against each value's size plus the typical size, so that near-zeros are judged fairly."""
        dtype = self.dtype if expected.dtype == torch.float64 else expected.dtype
        if actual.dtype != dtype or actual.shape != expected.shape:
            raise Mismatch(f"got {actual.dtype} {list(actual.shape)}, expected {dtype} {list(expected.shape)}")
        expected = expected.double()
        sizes = (expected.abs() + expected.square().mean().sqrt()).clamp_min(1e-30)
        errors = ((actual.cpu().double() - expected).abs() / sizes).nan_to_num(math.inf, math.inf)
        error = float(errors.max()) if errors.numel() else 0.0
        self.checks += 1
        self.worst_error = max(self.worst_error, error)
        if error > self.tolerance * slack:
            raise Mismatch(f"error {error:.2g}, allowed {self.tolerance * slack:.2g}")

    def holds(self, condition: Any, claim: str) -> None:
        self.checks += 1
        if not condition:
            raise Mismatch(f"not true: {claim}")

    @contextmanager
    def raises(self, pattern: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.holds(re.search(pattern, str(error)), f"the error `{str(error)[:200]}` mentions `{pattern}`")
        else:
            raise Mismatch("it returned instead of raising")

    def allocate_workspace(self, width: int, batch: int = 1, heads: int = 1, layers: int = 1, tokens: int = 64) -> None:
        """As DeepSpeed's layers do before their first call."""
        self.call(
            width, heads, 1, batch, layers, 1, False, 1, tokens, 1, function=f"allocate_workspace_{self.dtype_name}"
        )
        self.call(function="reset_cache")
