"""The rig's CPU runtime must catch what a GPU would get wrong."""

import subprocess

import pytest
from stacks import LATEST, NEWEST, TESTS, last_json


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    program = tmp_path_factory.mktemp("runtime") / "misbehave"
    archs = ("--offload-arch=gfx942", "--offload-arch=gfx1100")
    NEWEST.run("hipcc", "-std=c++17", *archs, TESTS / "programs/misbehave.hip", "-o", program)
    return lambda kernel, gpu="gfx942", **env: last_json(NEWEST.run(program, kernel, DS_ROCM_RIG_GPUS=gpu, **env))


@pytest.mark.parametrize(("gpu", "lanes"), [("gfx942", 64), ("gfx1100", 32)])
def test_waves_have_the_archs_width(launch, gpu, lanes):
    assert launch("sum_wave", gpu) == {"out": sum(range(lanes)), "launches": 1, "error": "no error", "fault": ""}


@pytest.mark.parametrize(("gpu", "lanes"), [("gfx950", 64), ("gfx1201", 32)])
def test_waves_have_the_archs_width_with_the_real_hipcc(gpu, lanes, tmp_path):
    source, lib = TESTS / "programs/misbehave.hip", LATEST.rocm_root / "lib"
    LATEST.run("hipcc", "-std=c++17", f"--offload-arch={gpu}", source, f"-Wl,-rpath,{lib}", "-o", tmp_path / "program")
    assert last_json(LATEST.run(tmp_path / "program", "sum_wave", DS_ROCM_RIG_GPUS=gpu))["out"] == sum(range(lanes))


def test_a_barrier_waits_for_every_wave(launch):
    assert launch("barrier", "gfx1100")["out"] == 63


def test_blocks_run_in_the_order_that_a_seed_gives(launch):
    in_order, first, again, other = [launch("last_block", DS_ROCM_RIG_SHUFFLE=seed)["out"] for seed in (None, 1, 1, 2)]
    assert in_order == 999 and first == again and len({in_order, first, other}) == 3


def test_conversion_saturates_and_division_by_zero_does_not_trap(launch):
    assert launch("convert")["out"] == 2**31 - 1


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        ("overrun_shared", "write out of bounds of shared memory"),
        ("read_unwritten", "read of uninitialised shared memory"),
        ("write_past_end", "write out of bounds of device memory"),
        ("write_before_start", "write out of bounds of device memory"),
        ("read_past_end", "read out of bounds of device memory"),
    ],
)
def test_memory_faults_are_caught(launch, kernel, fault):
    assert launch(kernel)["fault"].startswith(fault)


@pytest.mark.parametrize(
    ("kernel", "gpu", "error"),
    [
        ("too_many_threads", "gfx942", "invalid configuration"),
        ("past_launch_bound", "gfx942", "invalid configuration"),
    ],
)
def test_a_kernel_that_never_launched_shows(launch, kernel, gpu, error):
    result = launch(kernel, gpu)
    assert (result["launches"], result["out"]) == (0, -1)
    assert error in result["error"]


def test_a_launch_with_no_code_for_the_gpu_crashes_as_on_amds_runtime(launch):
    with pytest.raises(AssertionError, match="exit status -11"):
        launch("barrier", "gfx90a")


def test_torch_has_a_device_of_its_own():
    code = """
        import pytest, torch
        host = torch.ones(3)
        device = host.cuda().mul_(2)
        assert (host.tolist(), device.tolist(), str(device.device)) == ([1] * 3, [2] * 3, "cuda:0")
        assert torch.empty(3, device="cuda").isnan().all()
        with pytest.raises(RuntimeError, match="same device"):
            host + device
        print("done")
    """
    assert NEWEST.python(code).stdout == "done\n"


def test_the_command_passes_folder_environment_and_status_through(tmp_path):
    command = [TESTS / "rig/run", "--deepspeed", NEWEST.deepspeed, "--", "sh", "-c", 'echo "$PWD $ROCM_PATH"; exit 7']
    result = subprocess.run(["env", "ROCM_PATH=mine", *command], cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    assert (result.returncode, result.stdout) == (7, f"{tmp_path} mine\n")
