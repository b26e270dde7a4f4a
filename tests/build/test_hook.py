"""The hook is there when it is needed, and otherwise does nothing."""

import re
import shutil
import subprocess
import sys

import pytest
from code_objects import archs_in
from rig.registries import deepspeed_sdist
from sources import commit_all, copy_checkout, unpack_deepspeed
from stacks import CHECKOUT, FROM_PIP, LATEST, MAIN_OPS, NEWEST, OLDEST, linked_copy

IS_PATCHED = (
    "from deepspeed.ops.op_builder.builder import OpBuilder; print('patched', hasattr(OpBuilder.load, '__wrapped__'))"
)
NOT_INSTALLED = NEWEST.but(stock=True)
SOURCE = {"PYTHONPATH": "../src"}


@pytest.mark.parametrize(
    ("stack", "code", "env", "patched"),
    [
        (NEWEST, "", {}, True),
        (OLDEST, "", {}, True),
        (NOT_INSTALLED, "", SOURCE, False),
        (NOT_INSTALLED, "import ds_rocm_compat, deepspeed; ", SOURCE, True),
        (NOT_INSTALLED, "import deepspeed, ds_rocm_compat; ", SOURCE, True),
        (NEWEST, "", {"DS_ROCM_COMPAT": "0"}, False),
        (NEWEST, "import ds_rocm_compat; ", {"DS_ROCM_COMPAT": " Off\r"}, False),
        (NEWEST, "", {"DS_ROCM_COMPAT": "n"}, False),
        (NEWEST, "", {"DS_ROCM_COMPAT": "Disabled"}, False),
        (NEWEST, "", {"DS_ROCM_RIG_TORCH_HIP": ""}, False),  # a CPU torch
    ],
)
def test_when_the_builder_is_patched(stack, code, env, patched):
    assert f"patched {patched}" in stack.python(code + IS_PATCHED, **env).stdout


def test_an_unclear_switch_is_pointed_out():
    result = NEWEST.python(IS_PATCHED, DS_ROCM_COMPAT="nope")
    assert "patched True" in result.stdout and result.stderr.count("is 'nope', which leaves it on") == 1


def test_an_import_after_deepspeeds_builds_with_our_fixes():
    code = "import deepspeed, ds_rocm_compat; print(deepspeed.ops.op_builder.InferenceCoreBuilder().load().__name__)"
    assert NOT_INSTALLED.python(code, **SOURCE).stdout.endswith("inference_core_ops\n")


def test_an_old_deepspeed_imports_with_a_new_torch():
    stack = NEWEST.but(deepspeed="0.14.0")
    code = "import deepspeed; from deepspeed.elasticity import elastic_agent as e; print(e.log.name)"
    assert "cannot import name 'log'" in stack.python(code, status=1, DS_ROCM_COMPAT=0).stderr
    assert stack.python(code).stdout.endswith("server.api\n")


def test_both_copies_of_the_builder_are_patched(tmp_path):
    code = """
        import deepspeed, op_builder.builder as top, deepspeed.ops.op_builder.builder as inner
        from op_builder.inference_core_ops import InferenceCoreBuilder
        patched = [hasattr(each.OpBuilder.load, "__wrapped__") for each in (top, inner)]
        print(top is not inner, patched, InferenceCoreBuilder().load().__name__)
    """
    tree = unpack_deepspeed(NEWEST.deepspeed, tmp_path)
    assert NEWEST.python(code, cwd=tree).stdout.endswith("True [True, True] inference_core_ops\n")


def test_other_projects_builders_are_left_alone(tmp_path):
    (tmp_path / "op_builder").mkdir()
    (tmp_path / "op_builder/builder.py").write_text(
        "import torch\nclass OpBuilder:\n    def load(self): return 'theirs'\nCUDAOpBuilder = OpBuilder"
    )
    code = """
        import op_builder.builder, deepspeed.ops.op_builder.builder as base
        class Foreign(base.CUDAOpBuilder):
            NAME = "fused_adam"
            absolute_name = sources = None
            def jit_load(self, verbose): return "their own"
        print(op_builder.builder.OpBuilder().load(), Foreign("foreign").load())
    """
    assert NEWEST.python(code, cwd=tmp_path).stdout.endswith("theirs their own\n")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    NEWEST.run("pip", "wheel", "--no-deps", "-w", folder, copy_checkout(folder / "checkout"))
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def bare_python(wheel, tmp_path_factory):
    """An environment with our wheel, and neither torch nor DeepSpeed."""
    venv = tmp_path_factory.mktemp("bare")
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "-q", wheel], check=True)
    return venv / "bin/python"


def test_start_up_imports_only_the_hook_and_takes_under_2_ms(bare_python):
    def imports():
        report = subprocess.run([bare_python, "-X", "importtime", "-c", ""], capture_output=True, text=True).stderr
        return re.findall(r"\| +(\d+) \| ( *)(\S+)", report)

    runs = [imports() for _ in range(10)]
    position = [name for _, _, name in runs[0]].index("ds_rocm_compat")
    before, hook, package = runs[0][position - 2 : position + 1]
    assert hook[2] == "ds_rocm_compat.hook" and len(before[1]) <= len(package[1])  # nothing else is nested in it
    assert min(int(run[position][0]) for run in runs) < 2000


@pytest.mark.parametrize("version", [OLDEST.deepspeed, NEWEST.deepspeed])
def test_an_ordinary_pip_install_of_deepspeed_still_works(bare_python, version, tmp_path):
    pip = [
        bare_python,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-cache-dir",
        "--use-pep517",
        "--target",
        tmp_path,
    ]
    subprocess.run([*pip, deepspeed_sdist(version)], check=True)
    assert "'transformer_inference': True" not in (tmp_path / "deepspeed/git_version_info_installed.py").read_text()


def test_an_ordinary_pip_install_works_beside_a_rocm_torch(private):
    private.run("pip", "install", "--no-deps", "--no-cache-dir", "--force-reinstall", deepspeed_sdist(NEWEST.deepspeed))
    assert "error" not in private.script("load", "inference_core_ops")["inference_core_ops"]


@pytest.mark.parametrize(("command", "status"), [("doctor", 1), ("fixes", 0), ("build", 1), ("verify", 1)])
def test_commands_explain_a_missing_torch(bare_python, command, status):
    result = subprocess.run([bare_python.with_name("ds-rocm-compat"), command], capture_output=True, text=True)
    assert result.returncode == status
    assert "torch is not installed" in result.stdout + result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("source", "stack"),
    [
        ("wheel", OLDEST),
        *(
            pytest.param(*row, marks=pytest.mark.full)
            for row in (("git", OLDEST), ("wheel", FROM_PIP), ("git", LATEST))
        ),
    ],
    ids=str,
)
def test_the_readmes_first_job_when_installed_outside_the_checkout(source, stack, wheel, tmp_path):
    stack = stack.but(stock=True, venv=str(tmp_path / "venv"))
    stack.run(
        "pip",
        "install",
        wheel if source == "wheel" else f"git+file://{commit_all(copy_checkout(tmp_path / 'repository'))}",
    )
    elsewhere = {"cwd": tmp_path, "DS_ROCM_COMPAT_CACHE": tmp_path / "cache"}
    result = stack.run("python", shutil.copy(CHECKOUT / "examples/generate_like_xtts.py", tmp_path), **elsewhere)
    assert "takes the fused route" in result.stderr and "own code" not in result.stderr
    modules = stack.script("load", *MAIN_OPS, **elsewhere)
    assert [archs_in(module["file"]) for module in modules.values()] == [{stack.gpu}] * 2


RENAMES = [
    ("inference/engine.py", "_convert_to_dtype", "deepspeed.init_inference(torch.nn.Linear(2, 2))"),
    ("inference/engine.py", "_apply_injection_policy", "deepspeed.init_inference(torch.nn.Linear(2, 2))"),
    ("runtime/hybrid_engine.py", "populate_all_inference_policies", "deepspeed.DeepSpeedHybridEngine()"),
    ("inference/v2/engine_v2.py", "can_schedule", "deepspeed.inference.v2.build_hf_engine('.', None)"),
    ("ops/op_builder/builder.py", "jit_load", "deepspeed.ops.op_builder.FusedAdamBuilder().load()"),
]


@pytest.mark.parametrize(("file", "name", "feature"), RENAMES)
def test_a_renamed_method_closes_only_the_feature_that_needs_it(file, name, feature, tmp_path):
    package = linked_copy(NEWEST.site_packages / "deepspeed", tmp_path / "deepspeed", file)
    (package / file).write_text((NEWEST.site_packages / "deepspeed" / file).read_text().replace(name, f"{name}_2"))
    code = f"import deepspeed, deepspeed.inference.v2, torch; print('imported'); {feature}"
    result = NEWEST.python(code, status=1, PYTHONPATH=tmp_path, PYTHONDONTWRITEBYTECODE=1)
    error = result.stderr.splitlines()[-1]
    assert result.stdout.endswith("imported\n") and "CompatError" in error and name in error and "Upgrade" in error
