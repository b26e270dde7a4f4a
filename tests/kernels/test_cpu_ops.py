"""The CPU optimizers and async_io, against plain PyTorch."""

import pytest
from stacks import CLUSTER, NEWEST, OLDEST, SCRIPTS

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
        ("adagrad-keeps-gradients", "cpu_adagrad", "gradient"),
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


FAULTS = "missing_file short_file misuse closes_files frees_memory reads_into_any_tensor full_disk".split()
WITH_A_BUFFER_BETWEEN = OLDEST.but(deepspeed="0.15.0")


@pytest.mark.parametrize(
    "stack", [NEWEST, *(pytest.param(each, marks=FULL) for each in (FIRST, WITH_A_BUFFER_BETWEEN, CLUSTER))], ids=str
)
def test_async_io_raises_and_leaves_nothing_behind(stack, tmp_path):
    assert stack.script("async_io_faults", *FAULTS, cwd=tmp_path) == dict.fromkeys(FAULTS, True)


@FULL
@pytest.mark.parametrize(
    ("fix", "stack", "case"),
    [
        ("async-io-raises", NEWEST, "missing_file"),
        ("async-io-leaks", CLUSTER, "closes_files"),
        ("async-io-leaks", FIRST, "frees_memory"),
    ],
)
def test_async_io_has_a_fault_without_its_fix(fix, stack, case, tmp_path):
    stack.build_without(fix, "async_io", tmp_path)
    assert stack.script("async_io_faults", case, cwd=tmp_path, DS_ROCM_COMPAT_CACHE=tmp_path) == {case: False}


@FULL
def test_a_read_is_lost_without_its_fix(tmp_path):
    WITH_A_BUFFER_BETWEEN.build_without("async-io-transfers", "async_io", tmp_path)
    settings = {"cwd": tmp_path, "DS_ROCM_COMPAT_CACHE": tmp_path, "status": None}
    result = WITH_A_BUFFER_BETWEEN.run("python", SCRIPTS / "async_io_faults.py", "reads_into_any_tensor", **settings)
    assert "pin" in result.stderr  # it asks for the buffer in between, and the rig's torch cannot pin one


@FULL
def test_bf16_is_misread_only_without_its_fix(tmp_path):
    code = """
        import torch, deepspeed
        weight = torch.nn.Parameter(torch.ones(2, 64, dtype=torch.bfloat16)[0])
        weight.grad = torch.ones(2, 64, dtype=torch.bfloat16)[0]
        deepspeed.ops.adam.DeepSpeedCPUAdam([weight], lr=0.5).step()
        print("right", bool((weight == 0.5).all()))
    """
    assert "right True" in FIRST.python(code).stdout
    FIRST.build_without("cpu-optimizer-dtypes", "cpu_adam", tmp_path)
    assert "right False" in FIRST.python(code, DS_ROCM_COMPAT_CACHE=tmp_path).stdout


@FULL
def test_a_rollback_leads_to_nan_only_without_its_fix(tmp_path):
    code = """
        import torch, deepspeed
        torch.manual_seed(0)
        weight = torch.nn.Parameter(torch.ones(4096))
        weight.grad, optimizer = torch.randn(4096), deepspeed.ops.adam.DeepSpeedCPUAdam([weight])
        optimizer.step_subgroup(0), optimizer.rollback_subgroup(0), weight.grad.zero_(), optimizer.step_subgroup(0)
        print("finite", bool(weight.isfinite().all()))
    """
    assert "finite True" in CLUSTER.python(code).stdout
    CLUSTER.build_without("adam-rollback", "cpu_adam", tmp_path)
    assert "finite False" in CLUSTER.python(code, DS_ROCM_COMPAT_CACHE=tmp_path).stdout
