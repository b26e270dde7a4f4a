"""Products with weights of six bits."""

from __future__ import annotations

import torch

from ...ops import CORE
from ..registry import Shapes, check
from ..trial import NONE, Trial
from .ragged import HALVES

_MAGNITUDES = [(code % 4 + 4 * (code > 3)) * 2.0 ** (max(code // 4, 1) - 5) for code in range(32)]
VALUES = torch.tensor(_MAGNITUDES + [-value for value in _MAGNITUDES]).half()
# Tokens, outputs, inputs.
PRODUCTS = Shapes(
    quick=[(1, 256, 64), (1, 37, 8352), (3, 40, 576), (16, 8, 96), (17, 50, 4128)],
    sweep=[(tokens, 9, inputs) for tokens in (0, 1, 4, 5, 70) for inputs in (32, 1024, 2080, 4096, 14336)],
    draw=lambda random: (random.randint(1, 24), random.randint(1, 200), 32 * random.randint(1, 100)),
)


@check(CORE, "cuda_wf6af16_linear", PRODUCTS, HALVES)
def fp6_product(t: Trial, tokens: int, outputs: int, inputs: int) -> None:
    weight, x = VALUES[t.integers(0, 64, outputs, inputs, dtype=torch.int64)], t.random(tokens, inputs)
    scales, output = (t.random(outputs, 1, scale=0.1, mean=1) / 9 / inputs**0.5).half(), t.unwritten(tokens, outputs)
    t.call(output, x, *t.module.preprocess_weight(weight), scales, NONE, outputs, tokens, inputs, 1)
    t.expect(t.gpu(output), x @ (weight.double() * scales.double()).T)


@check(CORE, "preprocess_weight", dtypes=("fp16",))
def fp6_packing(t: Trial) -> None:
    """Every value comes back from every place in a run."""
    weight = torch.stack([VALUES.roll(shift) for shift in range(64)])
    packed = t.module.preprocess_weight(weight)
    layout = [(part.device.type, part.dtype, part.shape) for part in packed]
    t.holds(layout == [("cpu", torch.uint8, (64 * 64 * bits // 8,)) for bits in (2, 4)], "it fits DeepSpeed's buffers")
    for rows in (*torch.eye(64).double().split(16), torch.eye(64).double()):
        output = t.unwritten(len(rows), 64)
        t.call(output, rows, *packed, torch.ones(64).half(), NONE, 64, len(rows), 64, 1, function="cuda_wf6af16_linear")
        t.expect(t.gpu(output), rows @ weight.double().T, slack=0)
    for value in (0.03125, 1.125, 32, torch.nan):
        with t.raises("values that FP6"):
            t.module.preprocess_weight(torch.full((1, 32), value).half())
    with t.raises("multiple of 32"):
        t.module.preprocess_weight(weight[:, :48])
