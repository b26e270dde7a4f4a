"""Finding ROCm and the GPU, in the set-ups that users have."""

import pytest
from code_objects import archs_in
from stacks import NEWEST, OLDEST, linked_copy, without_rocm

from ds_rocm_compat.messages import CompatError
from ds_rocm_compat.system import toolchain


@pytest.mark.parametrize(
    ("gpus", "env", "expected"),
    [
        ("gfx1036,gfx1100", {}, ("gfx1100",)),  # an integrated GPU comes first
        ("gfx942,gfx1100", {}, ("gfx1100", "gfx942")),
        ("gfx942,gfx1100", {"HIP_VISIBLE_DEVICES": 1}, ("gfx1100",)),
        ("gfx1102", {"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}, ("gfx1100",)),
        ("gfx1100", {"GPU_ARCHS": "gfx942"}, ("gfx942",)),
        ("gfx1100", {"GPU_ARCHS": "gfx942", "PYTORCH_ROCM_ARCH": "gfx90a"}, ("gfx90a",)),
        ("gfx1100", {"GPU_ARCHS": "native", "PYTORCH_ROCM_ARCH": ""}, ("gfx1100",)),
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
    assert "not an AMD GPU arch" in tiny.load(PYTORCH_ROCM_ARCH="gfx942;sm_90")["error"]
    assert not tiny.cache.exists()
    assert "not an AMD GPU arch" in NEWEST.run("ds-rocm-compat", "build", "--arch", "sm_90", status=2).stderr


def test_one_build_holds_several_archs_and_serves_each(tiny):
    both = tiny.load(PYTORCH_ROCM_ARCH="gfx942:sramecc+:xnack- gfx1100")
    assert (archs_in(both["file"]), both["answer"]) == ({"gfx942:sramecc+:xnack-", "gfx1100"}, 42)
    radeon = tiny.load(DS_ROCM_RIG_GPUS="gfx1100")
    assert (radeon["file"], radeon["answer"]) == (both["file"], 42)


def test_code_for_the_wrong_gpu_raises(tiny):
    assert "check PYTORCH_ROCM_ARCH" in tiny.load(PYTORCH_ROCM_ARCH="gfx1100")["error"]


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
    with pytest.raises(CompatError, match="ROCM_HOME is .* lacks bin/hipcc"):
        toolchain.find_rocm("6.0")
