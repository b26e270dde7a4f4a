"""Finding ROCm and the GPU, in the set-ups that users have."""

import shutil
import signal
from pathlib import Path

import packaging
import pytest
from code_objects import archs_in
from rig.rocm_torch import site_packages
from stacks import CHECKOUT, FROM_PIP, LATEST, NEWEST, OLDEST, finish, linked_copy, without_rocm

from ds_rocm_compat.messages import CompatError
from ds_rocm_compat.system import toolchain


@pytest.mark.parametrize(
    ("gpus", "env", "expected"),
    [
        ("gfx1036,gfx1100", {}, ("gfx1100",)),  # an integrated GPU comes first
        ("gfx942,gfx1100", {}, ("gfx1100", "gfx942")),
        ("gfx942,gfx1100", {"HIP_VISIBLE_DEVICES": 1}, ("gfx1100",)),
        ("gfx1102", {"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}, ("gfx1100",)),
        ("gfx1100", {"GPU_ARCHS": "gfx942", "PYTORCH_ROCM_ARCH": "sm_90"}, ("gfx1100",)),
        ("", {"GPU_ARCHS": "gfx942", "PYTORCH_ROCM_ARCH": "gfx90a"}, ("gfx90a",)),
        ("", {"PYTORCH_ROCM_ARCH": "gfx942"}, ("gfx942",)),
    ],
)
def test_which_archs_are_built_for(gpus, env, expected):
    assert (
        NEWEST.python(
            "from ds_rocm_compat.system import archs; print(archs.targets())", DS_ROCM_RIG_GPUS=gpus, **env
        ).stdout
        == f"{expected}\n"
    )


def test_with_no_gpu_and_no_arch_the_error_names_the_variable():
    assert "export PYTORCH_ROCM_ARCH=" in NEWEST.run("ds-rocm-compat", "build", status=1, DS_ROCM_RIG_GPUS="").stderr


def test_a_nonsense_arch_is_refused_before_any_compiler_starts(tiny):
    assert "not an AMD GPU arch" in tiny.load(PYTORCH_ROCM_ARCH="gfx942;sm_90", DS_ROCM_RIG_GPUS="")["error"]
    assert not tiny.cache.exists()
    assert "not an AMD GPU arch" in NEWEST.run("ds-rocm-compat", "build", "--arch", "sm_90", status=2).stderr


AHEAD_OF_TIME = """
from ds_rocm_compat.builders.loading import request_ahead_of_time
request_ahead_of_time(TinyBuilder("tiny")).fill_cache()
"""
NINE_ARCHS = "gfx90a;gfx942;gfx950;gfx1030;gfx1100;gfx1101;gfx1151;gfx1200;gfx1201"


def test_one_build_holds_several_archs_and_serves_each_whatever_the_variables_say(tiny, tmp_path):
    both = tiny.load(PYTORCH_ROCM_ARCH="gfx942:sramecc+:xnack- gfx1100", TINY_BEFORE=AHEAD_OF_TIME)
    assert (archs_in(both["file"]), both["answer"]) == ({"gfx942:sramecc+:xnack-", "gfx1100"}, 42)
    node = without_rocm(NEWEST, tmp_path / "bin")
    for gpu in ("gfx942", "gfx1100"):
        served = tiny.load(DS_ROCM_RIG_GPUS=gpu, PYTORCH_ROCM_ARCH=NINE_ARCHS, **node)
        assert (served["file"], served["answer"]) == (both["file"], 42)


@pytest.mark.parametrize("left_over", [{"GPU_ARCHS": "gfx942"}, {"PYTORCH_ROCM_ARCH": NINE_ARCHS}], ids=["one", "nine"])
def test_load_builds_for_the_gpu_that_it_sees(tiny, left_over):
    loaded = tiny.load(DS_ROCM_RIG_GPUS="gfx1100", **left_over)
    assert (archs_in(loaded["file"]), loaded["answer"]) == ({"gfx1100"}, 42)


PIPS = FROM_PIP.but(torch=LATEST.torch)


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [("gfx1100,gfx1103", {"gfx1100"}), ("gfx1103,gfx1100", {"gfx1100", "gfx1103"}), ("gfx1150", {"gfx1150"})],
)
def test_an_integrated_gpu_is_built_for_only_if_it_is_the_default(gpus, expected, tiny):
    loaded = tiny.load(PIPS, DS_ROCM_RIG_GPUS=gpus)
    assert (archs_in(loaded["file"]), loaded["answer"]) == (expected, 42) and "untested" not in loaded["stderr"]


def test_a_launch_with_no_code_for_the_gpu_raises(tiny):
    second = {"DS_ROCM_RIG_GPUS": "gfx1100,gfx1036", "TINY_BEFORE": "import torch; torch.cuda.set_device(1)"}
    assert "built for another GPU than cuda:1" in tiny.load(**second)["error"]
    second["TINY_BEFORE"] += "\nfrom ds_rocm_compat.build import pipeline; pipeline._mark_gpus_without_code = id"
    assert finish(tiny.start(**second), None).returncode == -signal.SIGSEGV


def test_so_does_one_of_our_own_kernels():
    code = """
        import torch, deepspeed
        x = torch.ones(1, 8, device="cuda:1")
        deepspeed.ops.op_builder.InferenceBuilder().load().rms_norm(x, x[0], 1e-5)
    """
    assert "built for another GPU" in NEWEST.python(code, status=1, DS_ROCM_RIG_GPUS="gfx942,gfx1036").stderr


WANTS_HIPBLAS = "from ds_rocm_compat import ops; ops.OPS['tiny'] = ops.OpFacts(links='hipblas')"


def test_math_headers_that_only_the_compiler_knows_of(tiny, tmp_path):
    root = linked_copy(NEWEST.rocm_root, tmp_path / "rocm", "include/hipblas", "bin")
    (root / "bin").mkdir()
    for name in ("hipcc", "amdclang++"):  # copies, since each finds its headers by its own place
        shutil.copy(NEWEST.rocm_root / "bin" / name, root / "bin")
    settings = {"ROCM_PATH": root, "TINY_BEFORE": WANTS_HIPBLAS}
    assert "tiny needs hipblas/hipblas.h" in tiny.load(**settings)["error"]
    assert tiny.load(**settings, CPATH=NEWEST.rocm_root / "include")["answer"] == 42


def test_with_pips_rocm_the_advice_names_the_version_and_the_index():
    error = PIPS.script("load", "transformer")["transformer"]["error"]
    assert '"rocm[devel]==10.1.0"' in error and "AMD's own index" in error


def test_thrust_is_found_in_its_new_place(tiny, tmp_path):
    root = linked_copy(
        Path(PIPS.variables["PYTHONPATH"], "_rocm_sdk_core"), tmp_path / "_rocm_sdk_devel", "include/new"
    )
    (root / "include/hipccl/thrust").mkdir(parents=True)
    (root / "include/hipccl/thrust/complex.h").write_text("#define FROM_THRUST 7\n")
    tiny.set_answer("FROM_THRUST\n#include <thrust/complex.h>")
    assert tiny.load(PIPS, PYTHONPATH=tmp_path)["answer"] == 7


def test_a_leftover_rocm_path_does_not_replace_pips_rocm(tiny):
    loaded = tiny.load(PIPS, ROCM_PATH=NEWEST.rocm_root)
    assert loaded["answer"] == 42 and "ROCm 10.1)" in loaded["stderr"]
    assert "_rocm_sdk_core/lib/llvm/bin/clang++" in next(tiny.cache.rglob("*.log")).read_text()


@pytest.mark.parametrize("stack", [OLDEST, LATEST], ids=str)
def test_clang_builds_where_there_is_no_hipcc(stack, tiny, tmp_path):
    assert tiny.load(stack, ROCM_PATH=linked_copy(stack.rocm_root, tmp_path / "rocm", "bin/hipcc"))["answer"] == 42
    assert "/bin/amdclang++ " in next(tiny.cache.rglob("*.log")).read_text()


def test_pips_rocm_comes_before_the_systems(tiny, tmp_path):
    """These folders stand in for AMD's packages, which the registries lack."""
    (tmp_path / "_rocm_sdk_core").mkdir()
    pip = {"ROCM_PATH": None, "PYTHONPATH": tmp_path}
    assert 'pip install "rocm[devel]==' in tiny.load(**pip)["error"]
    (tmp_path / "_rocm_sdk_core").rmdir()
    linked_copy(NEWEST.rocm_root, tmp_path / "_rocm_sdk_core")
    linked_copy(NEWEST.rocm_root, tmp_path / "_rocm_sdk_devel")
    assert tiny.load(**pip)["answer"] == 42
    assert "_rocm_sdk_devel/bin/hipcc" in next(tiny.cache.rglob("*.log")).read_text()


def test_pips_layout_of_the_runtime_and_the_bitcode(tiny, tmp_path):
    """pip's torch brings no HIP runtime, and pip's ROCm has it only under its versioned name."""
    root = linked_copy(LATEST.rocm_root, tmp_path / "rocm", "lib/libamdhip64.so", "lib/llvm/amdgcn")
    (root / "lib/libamdhip64.so.7").symlink_to(LATEST.rocm_root / "lib/libamdhip64.so")
    (root / "lib/llvm/amdgcn").symlink_to(LATEST.rocm_root / "amdgcn")
    torch = linked_copy(
        site_packages(Path(LATEST.variables["CONDA_PREFIX"])) / "torch", tmp_path / "torch", "lib/libamdhip64.so"
    )
    before = "import pathlib, ds_rocm_compat.system.stack as s\n"
    before += f"vars(s.probe())['torch_folder'] = pathlib.Path('{torch}')"
    assert tiny.load(LATEST, ROCM_PATH=root, TINY_BEFORE=before)["answer"] == 42
    assert "--rocm-device-lib-path=rocm/lib/llvm/amdgcn/bitcode" in next(tiny.cache.rglob("*.log")).read_text()


def test_on_windows_we_stay_off_and_doctor_says_so():
    windows = "import sys; sys.platform = 'win32'; sys.modules.update(fcntl=None, pwd=None); sys.path += sys.argv[1:3]"
    code = f"{windows}\nfrom ds_rocm_compat import cli, hook\nprint(hook.is_armed())\n"
    code += "sys.argv[1:] = ['doctor']; cli.main()"
    packages = Path(packaging.__file__).parents[1]
    result = NEWEST.run("python", "-S", "-c", code, CHECKOUT / "src", packages)
    assert result.stdout == "False\n" and "only on Linux, so it is off here" in result.stderr


def test_rocm_with_a_trailing_slash_no_info_and_no_rocminfo_on_the_oldest_deepspeed(tiny, tmp_path):
    root = linked_copy(OLDEST.rocm_root, tmp_path / "usr", ".info", "bin/rocminfo")
    path = OLDEST.variables["PATH"].replace(f"{OLDEST.rocm_root}/bin:", "")
    assert tiny.load(OLDEST, ROCM_PATH=f"{root}/", PATH=path, CC="amdclang++")["answer"] == 42


def test_a_system_rocm_that_differs_from_torchs(tiny):
    assert tiny.load(DS_ROCM_RIG_TORCH_HIP="6.2.41134", CXX="amdclang++")["answer"] == 42


@pytest.mark.parametrize("stack", [OLDEST, NEWEST], ids=str)
def test_rocm_only_inside_the_torch_wheel(stack, tiny, tmp_path):
    error = tiny.load(stack, **without_rocm(stack, tmp_path / "bin"))["error"]
    assert "There is no hipcc" in error and "ROCM_PATH" in error


def test_where_rocm_is_looked_for(tmp_path, monkeypatch):
    (tmp_path / "rocm-6.0.2").symlink_to(OLDEST.rocm_root)
    (tmp_path / "rocm-6.3.3").symlink_to(NEWEST.rocm_root)
    monkeypatch.setattr(toolchain, "INSTALL_ROOT", tmp_path)
    monkeypatch.setenv("PATH", "")
    assert toolchain.find_rocm("6.3.42131").root.name == "rocm-6.3.3"
    monkeypatch.setenv("PATH", str(OLDEST.rocm_root / "bin"))
    assert toolchain.find_rocm("6.3.42131").release == "6.0"
    monkeypatch.setenv("ROCM_PATH", f" {NEWEST.rocm_root}/\r")
    assert toolchain.find_rocm("6.0").release == "6.3"
    monkeypatch.setenv("ROCM_HOME", str(tmp_path))
    with pytest.raises(CompatError, match="ROCM_HOME is .* lacks a compiler"):
        toolchain.find_rocm("6.0")
