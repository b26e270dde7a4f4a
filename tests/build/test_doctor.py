"""Each trap is named, with its way out."""

import json
import shutil

import pytest
from stacks import MAIN_OPS, NEWEST, UNPRIVILEGED, linked_copy, without_rocm


def examine(stack=NEWEST, before="", status=None, **env):
    code = f"import sys, pathlib\nfrom ds_rocm_compat import cli\n{before}\nsys.exit(cli.main())"
    result = stack.python(code, "doctor", "--json", status=status, **env)
    report = json.loads(result.stdout)
    assert result.returncode == (not report["ok"])
    return {item["name"]: f"{item['status']}: {item['detail']}" for item in report["checks"] + report["ops"]}


def test_a_healthy_machine(tmp_path):
    NEWEST.run("ds-rocm-compat", "build")
    found = examine(status=0)
    assert not [line for line in found.values() if line.startswith(("problem", "warning"))]
    assert [found[op] for op in MAIN_OPS] == ["ready: in the cache"] * 2
    assert found["evoformer_attn"].startswith("can't") and "CUTLASS" in found["evoformer_attn"]
    assert (
        "transformer_inference   will build"
        in NEWEST.run("ds-rocm-compat", "doctor", DS_ROCM_COMPAT_CACHE=tmp_path).stdout
    )


@pytest.mark.parametrize(
    ("settings", "status", "check", "words"),
    [
        ({"DS_ROCM_RIG_TORCH_HIP": ""}, 1, "torch", ("problem", "not a ROCm build", "pip install")),
        (
            {
                "DS_ROCM_RIG_TORCH_HIP": "",
                "before": "import torch; torch.version.cuda = '12.4'; torch.__version__ = '2.6.0+cu124'",
            },
            1,
            "torch",
            ("problem", "2.6.0+cu124 is not a ROCm build", "pip install"),
        ),
        ({"DS_ROCM_COMPAT": "0"}, 1, "hook", ("problem", "unset DS_ROCM_COMPAT")),
        (
            {"DS_ROCM_RIG_TORCH_HIP": "6.2.41134"},
            0,
            "rocm",
            ("warning", "differs from torch's 6.2", "export ROCM_PATH"),
        ),
        ({"DS_ROCM_RIG_GPUS": ""}, 1, "gpus", ("problem", "export PYTORCH_ROCM_ARCH")),
        ({"DS_ROCM_RIG_GPUS": "", "PYTORCH_ROCM_ARCH": "gfx942"}, 0, "gpus", ("warning", "building for gfx942")),
        ({"DS_ROCM_RIG_GPUS": "gfx1036,gfx1100"}, 0, "gpus", ("warning", "export HIP_VISIBLE_DEVICES=1")),
        ({"PYTORCH_ROCM_ARCH": "gfx1100"}, 0, "gpus", ("warning", "prebuilds would be for gfx1100", "unset PYTORCH")),
        ({"GPU_ARCHS": "sm_90"}, 1, "gpus", ("problem", "not an AMD GPU arch")),
        ({"stack": NEWEST.but(transformers="5.27.1")}, 0, "transformers", ("ok: 5.27.1",)),
        ({"CXX": 'g++ "-O2'}, None, "c++", ("problem", "CXX is not a valid command line")),
        ({"stack": NEWEST.but(deepspeed="none")}, 1, "deepspeed", ("problem", "pip install deepspeed")),
    ],
    ids="cpu-torch cuda-torch off other-rocm no-gpu login-node integrated other typo hf-5 quote no-deepspeed".split(),
)
def test_traps(settings, status, check, words):
    line = examine(status=status, **settings)[check]
    assert all(word in line for word in words), line


def test_no_hipcc_matters_only_to_ops_that_are_not_built(tmp_path):
    machine = without_rocm(NEWEST, tmp_path / "bin")
    found = examine(status=1, DS_ROCM_COMPAT_CACHE=tmp_path / "cache", **machine)
    assert "apt install" in found["rocm"] and "apt install g++" in found["c++"]
    assert found["transformer_inference"].startswith("can't: There is no hipcc")
    NEWEST.run("ds-rocm-compat", "build")
    assert examine(status=0, **machine)["transformer_inference"].startswith("ready")


@pytest.mark.parametrize("library", ["hipblas", "hiprand"])
def test_an_op_cant_be_built_without_a_header_that_it_includes(library, tmp_path):
    root = linked_copy(NEWEST.rocm_root, tmp_path / "rocm", f"include/{library}", "bin")
    shutil.copytree(NEWEST.rocm_root / "bin", root / "bin", symlinks=True)
    found = examine(ROCM_PATH=root, DS_ROCM_COMPAT_CACHE=tmp_path / "cache")
    assert found["transformer"].startswith("can't") and f"apt install {library}-dev" in found["transformer"]
    assert all(found[op].startswith("will build") for op in ("fused_adam", "fused_decoder", "transformer_inference"))


def test_rocm_10_is_named_and_placed_rightly():
    advice = examine(DS_ROCM_RIG_TORCH_HIP="7.16.26315", DS_ROCM_RIG_TORCH_ROCM="10.1.0")["rocm"]
    assert "install ROCm 10.1 and `export ROCM_PATH=/opt/rocm/core-10.1`" in advice


def test_missing_python_headers(tmp_path):
    hide = "import sysconfig; sysconfig.get_config_vars().update(INCLUDEPY='/nowhere', installed_base='/nowhere')"
    assert "apt install python3.11-dev" in examine(before=hide, status=1, DS_ROCM_COMPAT_CACHE=tmp_path)["python"]


def test_no_permission_for_the_gpu(tmp_path):
    (tmp_path / "kfd").touch(0o000)
    before = f"import ds_rocm_compat.cli.doctor; cli.doctor.KFD = pathlib.Path('{tmp_path}/kfd')"
    assert (
        "usermod -aG render,video" in examine(before=before, prefix=UNPRIVILEGED, status=1, DS_ROCM_RIG_GPUS="")["gpus"]
    )


@pytest.mark.parametrize(("transformers", "status"), [("5.27.1", "warning"), ("4.52.4", "ok")])
def test_a_transformers_that_coqui_fails_on(transformers, status, tmp_path):
    (tmp_path / "coqui_tts-0.28.0.dist-info").mkdir()
    (tmp_path / "coqui_tts-0.28.0.dist-info/METADATA").write_text("Name: coqui-tts\nVersion: 0.28.0\n")
    line = examine(NEWEST.but(transformers=transformers), PYTHONPATH=tmp_path)["transformers"]
    assert line.startswith(status) and ("pip install" in line) == (status == "warning")
