"""The Python around DeepSpeed's optimizers, against torch's."""

import copy
import functools
import inspect

import cpuinfo
import pytest
import torch
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lamb import FusedLamb
from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion
from tiny_models import assert_close

from ds_rocm_compat.messages import CompatError

cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)  # each CPU optimizer asks, and it takes a second
GRADIENTS = torch.randn(12, 2, 40, generator=torch.Generator().manual_seed(0)).bfloat16().float()
TORCHS = {FusedAdam: torch.optim.AdamW, DeepSpeedCPUAdam: torch.optim.AdamW, DeepSpeedCPUAdagrad: torch.optim.Adagrad}
ALL = [*TORCHS, FusedLion, DeepSpeedCPULion, FusedLamb]


def new(kind, dtypes=(torch.float32,) * 2, **settings):
    device = "cuda" if kind.__name__.startswith("Fused") else "cpu"
    weights = [torch.nn.Parameter(torch.full((40,), 0.0625, dtype=dtype, device=device)) for dtype in dtypes]
    return kind(weights, lr=0.01, weight_decay=0.0, **settings)


def weights_of(optimizer):
    return optimizer.param_groups[0]["params"]


def train(optimizer, steps=range(12), has_gradient=lambda step, index: True, step=None):
    for number in steps:
        for index, weight in enumerate(weights_of(optimizer)):
            weight.grad = GRADIENTS[number, index].to(weight) if has_gradient(number, index) else None
        (step or type(optimizer).step)(optimizer)
    return torch.stack([weight.detach().float().cpu() for weight in weights_of(optimizer)])


def resumed(kind, stored):
    optimizer = new(kind, [weight.dtype for weight in weights_of(stored)])
    for weight, old in zip(weights_of(optimizer), weights_of(stored)):
        weight.copy_(old)
    optimizer.load_state_dict(copy.deepcopy(stored.state_dict()))
    return optimizer


def now_and_then(step, index):
    return step % 3 == 2 if index else step >= 2


@pytest.mark.parametrize("kind", TORCHS)
def test_weights_that_are_frozen_for_a_while(kind):
    assert_close(*(train(new(each), has_gradient=now_and_then) for each in (kind, TORCHS[kind])))


@pytest.mark.parametrize("kind", ALL)
def test_a_weight_steps_as_it_would_alone(kind):
    alone = train(new(kind, [torch.float32]), has_gradient=now_and_then)
    assert_close(train(new(kind), has_gradient=now_and_then)[:1], alone)


def test_a_second_dtype_in_the_group():
    dtypes = torch.float32, torch.bfloat16
    assert_close(*(train(new(kind, dtypes))[0] for kind in (FusedAdam, torch.optim.AdamW)))


@pytest.mark.parametrize("kind", ALL)
def test_resuming_changes_nothing(kind):
    dtypes = (torch.float32, torch.float16 if "CPU" in kind.__name__ else torch.float32)
    train(first := new(kind, dtypes), range(7), now_and_then)
    second = resumed(kind, first)
    torch.testing.assert_close(second.state_dict()["state"], first.state_dict()["state"], rtol=0, atol=0)
    assert_close(*(train(each, range(7, 12), now_and_then) for each in (second, first)))


def test_fused_adam_resumes_from_torchs_state():
    train(first := new(torch.optim.AdamW), range(7), now_and_then)
    assert_close(train(resumed(FusedAdam, first), range(7, 12)), train(first, range(7, 12)))


def test_fused_adam_resumes_from_a_state_with_one_count_for_the_group():
    train(first := new(FusedAdam), range(7), step=inspect.unwrap(FusedAdam.step))
    assert [state["step"] for state in first.state.values()] == [0, 7]
    assert_close(train(resumed(FusedAdam, first), range(7, 12)), train(new(torch.optim.AdamW)))


def test_deepspeeds_own_step_is_wrong():
    theirs = train(new(FusedAdam), has_gradient=now_and_then, step=inspect.unwrap(FusedAdam.step))
    assert (theirs - train(new(torch.optim.AdamW), has_gradient=now_and_then)).abs().max() > 0.005


@pytest.mark.parametrize("setting", ["amsgrad", "maximize"])
@pytest.mark.parametrize("kind", [FusedAdam, DeepSpeedCPUAdam])
def test_a_setting_that_would_be_ignored_raises(kind, setting):
    train(stored := new(torch.optim.AdamW, **{setting: True}), range(1))
    with pytest.raises(CompatError, match=setting):
        train(resumed(kind, stored))
    with pytest.raises(CompatError, match=setting):
        train(kind([{"params": weights_of(new(kind)), setting: True}]))


def test_amsgrad_as_an_argument_raises():
    with pytest.raises(CompatError, match="amsgrad"):
        new(DeepSpeedCPUAdam, amsgrad=True)
