from __future__ import annotations

from typing import Any

import torch

from ..registry import Shapes, check
from ..trial import Trial

RATE, BETA1, BETA2, EPSILON, DECAY, STEP, CHUNK = 0.25, 0.9, 0.99, 1e-6, 0.125, 3, 2048
# A launch holds up to 36 or 48 tensors, and 320 chunks.
SIZES = Shapes(
    quick=[((5, 2049, 1),), ((7, 0, 300, 0),)],
    sweep=[((3,) * 50,), ((321 * CHUNK, 5),), ((0,) * 50 + (9,),)],
    draw=lambda random: (tuple(random.randint(1, 5000) for _ in range(3)),),
)


def _state(t: Trial, sizes: tuple[int, ...]) -> list[list[torch.Tensor]]:
    """Gradients, parameters, and the two moments."""
    return [
        *([t.random(size) for size in sizes] for _ in range(3)),
        [t.rounded(t.random(size).abs() + 0.5) for size in sizes],
    ]


def _expect_all(t: Trial, given: list[list[torch.Tensor]], expected: list[torch.Tensor]) -> None:
    for tensors, values in zip(given, expected):
        t.expect(torch.cat(t.gpu(tensors)), values)


@check("fused_adam", "multi_tensor_adam", SIZES)
def adam(t: Trial, sizes: tuple[int, ...]) -> None:
    for decoupled in (0, 1):
        state = _state(t, sizes)
        t.call(CHUNK, torch.zeros(1, dtype=torch.int32), state, RATE, BETA1, BETA2, EPSILON, STEP, decoupled, 1, DECAY)
        gradient, parameter, first, second = map(torch.cat, state)
        gradient = gradient + DECAY * parameter * (1 - decoupled)
        first, second = first.lerp(gradient, 1 - BETA1), second.lerp(gradient**2, 1 - BETA2)
        update = first / (1 - BETA1**STEP) / ((second / (1 - BETA2**STEP)).sqrt() + EPSILON)
        _expect_all(t, state[1:], [parameter - RATE * (update + DECAY * parameter * decoupled), first, second])


@check("fused_adam", "multi_tensor_adam", dtypes=("fp16",))
def adam_with_mixed_dtypes(t: Trial) -> None:
    state = _state(t, (64,))
    state[1] = [state[1][0].float()]
    with t.raises("one dtype"):
        t.call(CHUNK, torch.zeros(1, dtype=torch.int32), state, RATE, BETA1, BETA2, EPSILON, STEP, 1, 1, DECAY)


@check("fused_lion", "multi_tensor_lion", SIZES)
def lion(t: Trial, sizes: tuple[int, ...]) -> None:
    gradients, parameters, _, moments = _state(t, sizes)
    # At least 0.5 in size, which keeps the sign of the update clear of rounding.
    moments = [
        t.rounded(moment * gradient.sign() * (-1) ** index)
        for index, (moment, gradient) in enumerate(zip(moments, gradients))
    ]
    moments = [moment.masked_fill(moment == 0, 1) for moment in moments]
    t.call(CHUNK, torch.zeros(1, dtype=torch.int32), [gradients, parameters, moments], RATE, 0.9375, BETA2, STEP, DECAY)
    gradient, parameter, moment = map(torch.cat, (gradients, parameters, moments))
    stepped = parameter * (1 - RATE * DECAY) - RATE * moment.lerp(gradient, 0.0625).sign()
    _expect_all(t, [parameters, moments], [stepped, moment.lerp(gradient, 1 - BETA2)])


@check(
    "fused_lamb", "lamb", Shapes([(5,), (513,), (40000,)], [(31,), (33,), (65,), (512 * 512 + 7,)]), ("fp32", "fp16")
)
def lamb(t: Trial, size: int) -> None:
    """The dtype is the gradient's, and that of a copy of the fp32 parameters."""
    gradient, parameter, first, second = (tensors[0] for tensors in _state(t, (size,)))
    master, copy = [part.float() for part in (parameter, first, second)], t.unwritten(size)
    trust = t.call(
        master[0], copy, *master[1:], gradient, RATE, BETA1, BETA2, 100.0, 0.01, EPSILON, 2.0, STEP, 1, 1, DECAY
    )
    first, second = first.lerp(gradient / 2, 1 - BETA1), second.lerp((gradient / 2) ** 2, 1 - BETA2)
    update = first / (second.sqrt() + EPSILON) + DECAY * parameter
    ratio = parameter.norm() / update.norm()
    stepped = parameter - RATE * (1 - BETA2**STEP) ** 0.5 / (1 - BETA1**STEP) * ratio * update
    t.expect(trust, ratio.float().view(1))
    for tensor, expected in zip(master, (stepped, first, second)):
        t.expect(t.gpu(tensor), expected.float())
    if t.dtype == torch.float16:
        t.expect(t.gpu(copy), stepped)


@check("fused_lamb", "lamb", dtypes=("fp32",))
def lamb_of_nothing(t: Trial) -> None:
    trust = t.call(*(t.random(0) for _ in range(5)), RATE, BETA1, BETA2, 100.0, 0.01, EPSILON, 2.0, STEP, 1, 1, DECAY)
    t.expect(trust, torch.ones(1))


def _in_mixed_layouts(t: Trial, count: int, settings: tuple[float, ...]) -> None:
    """Against the same step on contiguous tensors, which the other cases check."""
    state = [tensors[0].view(2, 3, 4, 5) for tensors in _state(t, (120,))][:count]
    layouts: Any = (lambda x: x.contiguous(memory_format=torch.channels_last), lambda x: x.mT.contiguous().mT)
    variants = [[tensor.clone() for tensor in state]]
    variants += [
        [layout(x) if kind == odd else x.clone() for kind, x in enumerate(state)]
        for layout in layouts
        for odd in range(count)
    ]
    t.call(CHUNK, torch.zeros(1, dtype=torch.int32), [list(kind) for kind in zip(*variants)], *settings)
    for variant in variants[1:]:
        t.expect(torch.stack(t.gpu(variant)), torch.stack(t.gpu(variants[0])).cpu(), slack=0)


@check("fused_adam", "multi_tensor_adam")
def adam_in_mixed_layouts(t: Trial) -> None:
    _in_mixed_layouts(t, 4, (RATE, BETA1, BETA2, EPSILON, STEP, 1, 1, DECAY))


@check("fused_lion", "multi_tensor_lion")
def lion_in_mixed_layouts(t: Trial) -> None:
    _in_mixed_layouts(t, 3, (RATE, BETA1, BETA2, STEP, DECAY))
