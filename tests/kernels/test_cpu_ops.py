"""The CPU optimizers and async_io, against plain PyTorch."""

import pytest
from stacks import NEWEST, OLDEST, SCRIPTS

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
        ("strided-parameters", "async_io", "handle gaps"),
    ],
)
def test_a_cpu_op_is_wrong_without_its_fix(fix, op, case, tmp_path):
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


@FULL
def test_async_io_fails_for_parts_of_sectors_without_its_fix(tmp_path):
    FIRST.build_without("async-io-alignment", "async_io", tmp_path)
    settings = {"status": None, "cwd": tmp_path.parent, "DS_ROCM_COMPAT_CACHE": tmp_path}
    result = FIRST.run("python", SCRIPTS / "cpu_ops.py", "async_io", **settings)
    assert result.returncode and "Invalid argument" in result.stderr


@FULL
@pytest.mark.parametrize("room", [0, 3 * 4096 + 2048], ids=["none", "for-part-of-the-last-block"])
def test_a_failed_write_is_silent_only_without_its_fix(room, tmp_path):
    code = f"""
        import resource, tempfile, torch, deepspeed
        handle = deepspeed.ops.op_builder.AsyncIOBuilder().load().aio_handle(4096, 4, False, True, 1)
        with tempfile.TemporaryDirectory(dir={str(tmp_path)!r}) as folder:
            resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))
            handle.sync_pwrite(handle.new_cpu_locked_tensor(4096, torch.ones(1)), folder + "/data")
    """
    result = FIRST.python(code, status=None)
    assert result.returncode and "async_io could not read or write a file" in result.stderr
    FIRST.build_without("async-io-errors", "async_io", tmp_path / "cache")
    FIRST.python(code, DS_ROCM_COMPAT_CACHE=tmp_path / "cache")


@FULL
def test_a_wait_hangs_only_without_its_fix(tmp_path):
    code = f"""
        import faulthandler, os, torch, deepspeed
        op = deepspeed.ops.op_builder.AsyncIOBuilder().load()
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # so the waiting thread runs as soon as it is woken
        handle = op.aio_handle(4096, 4, False, True, 1)
        for _ in range(500):
            faulthandler.dump_traceback_later(20, exit=True)
            for name in "abcd":
                handle.async_pwrite(torch.ones(1024), {str(tmp_path)!r} + "/" + name)
            handle.wait()
    """
    FIRST.python(code)
    FIRST.build_without("async-io-deadlock", "async_io", tmp_path / "cache")
    assert "Timeout" in FIRST.python(code, status=1, DS_ROCM_COMPAT_CACHE=tmp_path / "cache").stderr
