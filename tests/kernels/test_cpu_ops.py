"""The CPU optimizers and async_io, against plain PyTorch."""

import pytest
from stacks import NEWEST, OLDEST

FULL = pytest.mark.full
FIRST = OLDEST.but(deepspeed="0.14.0")


@pytest.mark.parametrize("stack", [NEWEST, pytest.param(FIRST, marks=FULL)], ids=str)
@pytest.mark.parametrize("op", ["cpu_adam", "cpu_adagrad", "cpu_lion", "async_io"])
def test_the_cpu_ops_work(stack, op):
    assert max(stack.script("cpu_ops", op).values()) < 1e-5


@FULL
@pytest.mark.parametrize("op", ["utils", "pin_memory", "reflow_cpu_adam", "reflow_cpu_lion"])
def test_the_helper_ops_load(op):
    assert NEWEST.script("load", op)[op]["exports"]


@FULL
@pytest.mark.parametrize(
    ("fix", "op", "case"),
    [
        ("lion-sign-mask", "cpu_lion", "plain"),
        ("adagrad-weight-decay", "cpu_adagrad", "decayed"),
        ("strided-parameters", "cpu_adam", "transposed"),
    ],
)
def test_an_optimizer_is_wrong_without_its_fix(fix, op, case, tmp_path):
    FIRST.build_without(fix, op, tmp_path)
    assert FIRST.script("cpu_ops", op, DS_ROCM_COMPAT_CACHE=tmp_path)[case] > 0.01


@FULL
def test_a_locked_tensor_overruns_its_memory_without_its_fix(tmp_path):
    FIRST.build_without("locked-tensor-size", "async_io", tmp_path)
    code = """
        import torch, deepspeed
        handle = deepspeed.ops.op_builder.AsyncIOBuilder().load().aio_handle(4096, 4, False, True, 1)
        print("elements", len(handle.new_cpu_locked_tensor(1000, torch.ones(1))))
    """
    assert "elements 4000" in FIRST.python(code, DS_ROCM_COMPAT_CACHE=tmp_path).stdout
