"""Calls that cannot be served. Each must raise an error that names the cause."""

from __future__ import annotations

from ...ops import CORE, INFERENCE
from ..registry import Shapes, check
from ..trial import NONE, Trial
from .attention import Layer

HALF = ("fp16",)


@check(INFERENCE, "layer_norm", Shapes([("float64",), ("short gamma",), ("mixed dtypes",), ("on the CPU",)]), HALF)
def norm_with_bad_arguments(t: Trial, fault: str) -> None:
    x, gamma = t.gpu(t.random(1, 2, 768)), t.gpu(t.random(768))
    arguments, complaint = {
        "float64": ((x.double(), gamma.double(), gamma.double()), "float32, float16 and bfloat16"),
        "short gamma": ((x, gamma[:760], gamma), "gamma must have 768 elements"),
        "mixed dtypes": ((x, gamma.float(), gamma), "gamma must be Half"),
        "on the CPU": ((x, gamma, gamma.cpu()), "beta must be on cuda"),
    }[fault]
    with t.raises(complaint):
        t.module.layer_norm(*arguments, 1e-5)


@check(INFERENCE, "bias_add_{}", dtypes=HALF)
def dtype_other_than_in_the_name(t: Trial) -> None:
    with t.raises("must be Half"):
        t.call(t.random(1, 2, 64).float(), t.random(64).float())


@check(INFERENCE, "vector_matmul_{}", dtypes=HALF)
def weight_of_another_width(t: Trial) -> None:
    t.allocate_workspace(64)
    with t.raises("does not fit rows of 64"):
        t.call(t.random(1, 2, 64), t.random(72, 64), False, NONE, False, False)


@check(INFERENCE, "softmax_{}", dtypes=HALF)
def mask_that_is_too_short(t: Trial) -> None:
    with t.raises("mask of shape"):
        t.call(t.random(1, 2, 4, 8), t.random(1, 1, 1, 6), NONE, False, False, False, 0, False, 1.0, 0, 1)


@check(INFERENCE, "softmax_context_{}", dtypes=HALF)
def step_with_another_batch(t: Trial) -> None:
    t.allocate_workspace(64, 3, 2)
    layer = Layer(t, 2, 32)
    layer.prompt(2, 3)
    with t.raises("batch of 2"):
        layer.call(t.random(3, 1, 192))
    layer.step(2)


@check(INFERENCE, "add_padding_{}", dtypes=HALF)
def heads_too_large_to_pad(t: Trial) -> None:
    t.allocate_workspace(256, tokens=512)
    with t.raises("at most 128"):
        t.call(*[t.random(1, 1, 16, 160)] * 3)


@check(CORE, "gated_activation", dtypes=HALF)
def output_that_is_too_small(t: Trial) -> None:
    with t.raises("output must have shape"):
        t.call(t.unwritten(2, 24), t.random(2, 64), None, 3)
