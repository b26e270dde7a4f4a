"""`DS_BUILD_*` with pip, as on a cluster."""

import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from code_objects import archs_in
from sources import commit_all, installed_ops, unpack_deepspeed
from stacks import CLUSTER, FUSED, INTEGERS, MAIN_OPS, NEWEST, TESTS, UNSUPPORTED, without_rocm

PIP_OPTIONS = ("--no-build-isolation", "--no-deps", "--no-cache-dir", "-v")
MAIN = {"DS_BUILD_TRANSFORMER_INFERENCE": 1, "DS_BUILD_INFERENCE_CORE_OPS": 1, "PYTORCH_ROCM_ARCH": "gfx942"}
LEFT_OUT = "CUTLASS_OPS EVOFORMER_ATTN FP_QUANTIZER GDS RAGGED_DEVICE_OPS SPARSE_ATTN DEEP_COMPILE".split()
# The settings of DeepSpeed's issue 7843.
REPORTED = {"CC": "amdclang++", "PYTORCH_ROCM_ARCH": "gfx942", "GPU_ARCHS": "gfx942", "DS_BUILD_OPS": 1}
REPORTED |= {f"DS_BUILD_{name}": 0 for name in LEFT_OUT}


def tracked_tree(stack, folder):
    tree = unpack_deepspeed(stack.deepspeed, folder)
    # As in DeepSpeed's repository, what setup.py writes is not tracked.
    (tree / ".gitignore").write_text("*.egg-info\nbuild/\n*.so\n__pycache__\ngit_version_info_installed.py\n")
    return commit_all(tree)


def changes_in(tree):
    return subprocess.run(["git", "status", "--short"], cwd=tree, capture_output=True, text=True, check=True).stdout


def assert_loaded_from(stack, package, ops, **env):
    for name, module in stack.script("load", *ops, **env).items():
        assert Path(module.get("file", "/")).resolve().is_relative_to(package.resolve()), (name, module)


def assert_generates_on_the_fused_route(stack, **env):
    stack.check("families", "-k", "test_each_dtype and float32 and gpt2", **env)


@pytest.fixture(scope="module")
def login_node_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prebuilt")
    tree = tracked_tree(NEWEST, folder)
    NEWEST.but(gpu="none").run("pip", "wheel", *PIP_OPTIONS, "-w", folder, ".", cwd=tree, **MAIN)
    assert changes_in(tree) == ""
    return next(folder.glob("*.whl"))


def test_what_a_login_node_built_verifies_with_no_compiler(login_node_wheel, private, tmp_path):
    private.run("pip", "install", "--no-deps", "--force-reinstall", login_node_wheel)
    package = private.site_packages / "deepspeed"
    machine = {**without_rocm(private, tmp_path / "bin"), "DS_ROCM_COMPAT_CACHE": tmp_path / "cache"}
    assert installed_ops(package) == set(MAIN_OPS)
    assert [archs_in(library) for library in package.rglob("*.so")] == [{"gfx942"}] * 3  # the fused kernels come along
    assert_loaded_from(private, package, MAIN_OPS, **machine)
    assert private.cli_json("verify", **machine)["failures"] == []
    assert_generates_on_the_fused_route(private, **machine)
    refused = private.script("load", "transformer_inference", DS_ROCM_COMPAT=0)["transformer_inference"]
    assert "gives wrong results without it" in refused["error"]
    report = private.run("ds_report", **machine).stdout
    assert re.search(r"transformer_inference .*YES.*OKAY", report) and re.search(r"fused_adam .*NO.*NO", report)
    elsewhere = private.script("load", MAIN_OPS[0], DS_ROCM_RIG_GPUS="gfx1100", **machine)
    assert "There is no hipcc" in elsewhere[MAIN_OPS[0]]["error"]


def test_a_shared_cache_with_transformer_inference_serves_the_fused_route(tmp_path):
    built = NEWEST.but(gpu="none").cli_json("build", "--arch=gfx942", "transformer_inference")["libraries"]
    (tmp_path / "v1").mkdir()
    for library in built.values():
        shutil.copy(library, tmp_path / "v1")
    assert_generates_on_the_fused_route(NEWEST, DS_ROCM_COMPAT_CACHE=tmp_path, **without_rocm(NEWEST, tmp_path / "bin"))


def test_with_no_compiler_and_no_kernels_the_model_runs_its_own_code(tmp_path):
    code = (
        "from tiny_models import *; ids = tokens(1, 4); assert torch.equal(*(generate(m, ids) for m in pair('gpt2')))"
    )
    machine = {"DS_ROCM_COMPAT_CACHE": tmp_path, **without_rocm(NEWEST, tmp_path / "bin")}
    said = NEWEST.python(code, cwd=TESTS / "models", **machine).stderr
    assert said.count("runs its own code, because the fused kernels are not available. There is no hipcc") == 1


def test_an_op_that_was_prebuilt_without_us_is_built_anew(private, tmp_path):
    tree, op = tracked_tree(NEWEST, tmp_path), "spatial_inference"
    private.run(
        "pip",
        "install",
        *PIP_OPTIONS,
        "--force-reinstall",
        ".",
        cwd=tree,
        DS_BUILD_SPATIAL_INFERENCE=1,
        DS_ROCM_COMPAT=0,
    )
    assert_loaded_from(private, private.site_packages, [op], DS_ROCM_COMPAT=0)
    assert_loaded_from(private, Path(os.environ["DS_ROCM_COMPAT_CACHE"]), [op])
    assert re.search(r"spatial_inference .*NO.*OKAY", private.run("ds_report").stdout)


@pytest.mark.parametrize(
    ("request_", "complaint"),
    [
        ({"DS_BUILD_FUSED_ADAM": 1}, "export PYTORCH_ROCM_ARCH"),
        ({"DS_BUILD_EVOFORMER_ATTN": 1}, "needs CUTLASS"),
        ({"DS_BUILD_FUSED_LION": 1, "GPU_ARCHS": "gfx1030", "ROCM_PATH": "/no/rocm"}, "hipcc"),
    ],
)
def test_a_request_that_cannot_be_met_is_never_dropped(request_, complaint, tmp_path):
    tree = unpack_deepspeed(NEWEST.deepspeed, tmp_path)
    assert (
        complaint
        in NEWEST.but(gpu="none").run("python", "setup.py", "build_ext", cwd=tree, status=1, **request_).stderr
    )


@pytest.mark.full
def test_hipblas_and_hiprand_are_linked():
    library = NEWEST.script("load", "transformer")["transformer"]["file"]
    needed = NEWEST.run("readelf", "-d", library).stdout
    assert "[libhiprand.so]" in needed and "[libhipblas.so]" in needed


@pytest.mark.full
def test_the_reported_commands(tmp_path):
    stack, tree = CLUSTER.but(venv=str(tmp_path / "venv")), tracked_tree(CLUSTER, tmp_path)
    settings = {**REPORTED, "ROCM_PATH": f"{stack.rocm_root}/", "cwd": tree}
    result = stack.run("pip", "install", "--no-build-isolation", "-e", ".", **settings)
    ops = installed_ops(tree / "deepspeed")
    assert {*MAIN_OPS, "async_io", "cpu_adam", "fused_lamb", "ragged_ops", "stochastic_transformer", "utils"} <= ops
    assert changes_in(tree) == ""
    assert_loaded_from(stack, tree, ops)
    logs = [log.read_text() for log in Path(os.environ["DS_ROCM_COMPAT_CACHE"]).rglob("fused_lamb-*.log")]
    assert logs and not re.search(r"'data<|data<T>", "".join([*logs, result.stdout, result.stderr]))

    stack.run("pip", "wheel", *PIP_OPTIONS, "-w", tmp_path, ".", **settings)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert len([name for name in wheel.namelist() if name.endswith(".so")]) == len([*ops, FUSED])
    stack.run("pip", "install", *PIP_OPTIONS, "--force-reinstall", ".", **settings)
    assert_loaded_from(stack, stack.site_packages, ops)


@pytest.mark.full
def test_the_reported_commands_fail_without_us(tmp_path):
    stack = CLUSTER.but(stock=True, venv=str(tmp_path / "venv"))
    # The ops that come before inference_core_ops build, and take minutes.
    earlier = "AIO CPU_ADAGRAD CPU_ADAM CPU_LION FUSED_ADAM FUSED_LAMB FUSED_LION".split()
    settings = {
        **REPORTED,
        **{f"DS_BUILD_{name}": 0 for name in earlier},
        "cwd": tracked_tree(CLUSTER, tmp_path),
        "MAX_JOBS": 2,
    }
    result = stack.run("pip", "install", "--no-build-isolation", "-e", ".", status=1, **settings)
    assert "use of undeclared identifier '__ll2bfloat16_rn'" in result.stdout + result.stderr


@pytest.mark.full
@pytest.mark.parametrize("stack", [CLUSTER, NEWEST], ids=str)
def test_ds_build_ops_alone_with_no_gpu(stack, tmp_path):
    tree = tracked_tree(stack, tmp_path)
    stack.but(gpu="none").run(
        "pip", "wheel", *PIP_OPTIONS, "-w", tmp_path, ".", cwd=tree, DS_BUILD_OPS=1, GPU_ARCHS="gfx942"
    )
    every_op = {finding["name"] for finding in stack.cli_json("doctor")["ops"]}
    assert installed_ops(tree / "deepspeed") == every_op - {*UNSUPPORTED, "dc", FUSED, INTEGERS}


@pytest.mark.full
def test_tensor_data_warns_without_its_fix(tmp_path):
    NEWEST.build_without("tensor-data", "fused_lamb", tmp_path)
    assert "data<T>" in next(tmp_path.rglob("*.log")).read_text()
