"""The engine's linear layers, with weights of 16 bits or of 6."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..messages import CompatError
from .settings import IDENTITY

LARGEST_FP6, FP6_RUN = 28, 32


def to_fp6(weight: Tensor) -> tuple[Tensor, Tensor]:
    """FP6's values and a scale for each row, in fp16. DeepSpeed asks qtorch, which builds CUDA code on import."""
    values = weight.cuda().float()
    scales = (values.abs().amax(1, keepdim=True) / LARGEST_FP6).half().clamp_min(2**-24)
    values = values.div_(scales).clamp_(-LARGEST_FP6, LARGEST_FP6)
    # A quarter of the power of two below each value, from its exponent's bits. Under 1/4, the steps stay the same.
    steps = (values.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_min_(0.25).div_(4)
    return values.div_(steps).round_().mul_(steps).half(), scales


@dataclass
class Linear:
    """The result lies in a buffer that the next call overwrites, as with DeepSpeed's."""

    kernels: Any
    parameter_class: Any
    dtype: torch.dtype
    most_tokens: int
    inputs: int
    outputs: int
    is_fp6: bool = False
    activation: int = IDENTITY
    is_gated: bool = False

    def __post_init__(self) -> None:
        self.is_fp6 = self.is_fp6 and self.inputs % FP6_RUN == 0
        widths = (self.outputs * 2, self.outputs) if self.is_gated else (self.outputs,)
        self.buffers = [torch.empty(self.most_tokens, width, dtype=self.dtype, device="cuda") for width in widths]
        self.tokens, self.views = self.most_tokens, self.buffers

    def transform_param(self, given: Tensor) -> Any:
        if not self.is_fp6 or given.dim() == 1:
            return self.parameter_class.initialize(given.to(self.dtype))
        values, scales = to_fp6(given)
        # They wait on the host, as the engine copies all weights into one buffer on the GPU.
        last_words, words = (part.cpu() for part in self.kernels.preprocess_weight(values))
        return self.parameter_class.initialize(last_words, words=words, scales=scales.cpu())

    def __call__(self, x: Tensor, w: Any, b: Tensor | None = None) -> Tensor:
        if self.tokens != (tokens := x.shape[0]):
            self.tokens, self.views = tokens, [buffer[:tokens] for buffer in self.buffers]
        sums, output = self.views[0], self.views[-1]
        if not self.is_fp6:
            self.kernels.blas_linear(sums, x, w)
        elif hasattr(w, "words"):
            self.kernels.cuda_wf6af16_linear(sums, x, w, w.words, w.scales, x, sums.shape[1], tokens, self.inputs, 1)
        else:
            raise CompatError(
                "This checkpoint does not hold FP6 in our packing. Build it again from the original model."
            )
        if self.is_gated:
            self.kernels.gated_activation(output, sums, b, self.activation)
        elif b is not None or self.activation != IDENTITY:
            self.kernels.bias_activation(output, b, self.activation)
        return output
