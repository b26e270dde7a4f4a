"""Weights of 8 and 4 bits. The check_*.py files run inside each stack."""

import pytest
from code_objects import gemv_costs, instructions, kernel_resources
from rig.registries import conda_env
from rig.rocm_torch import site_packages
from rig.store import call, digest, made
from stacks import CHECKOUT, INTEGERS, LATEST, OLDEST, SCRIPTS, TODAY

MAKER = SCRIPTS / "quantized_checkpoints.py"
# gptqmodel does not run on later releases of transformers.
WITH_QUANTIZERS = LATEST.but(gpu="gfx942", transformers="5.18.0")
QUANTIZERS = "transformers==5.18.0 compressed-tensors gptqmodel==7.6.0 optimum accelerate"
WORKERS = {"GPTQMODEL_CPU_WORKERS": "2"}  # its default is too few for itself on two cores


def their_environment():
    """Those libraries on a CPU torch, and nothing of ours."""
    prefix = conda_env("quantizers", f"pytorch-cpu={LATEST.torch}", "python=3.11", "pip")
    made(
        "quantizers/packages",
        lambda _: call(prefix / "bin/python", "-m", "pip", "install", *QUANTIZERS.split()),
        QUANTIZERS,
    )
    return prefix


def by_their_libraries(*arguments, cwd):
    call(their_environment() / "bin/python", MAKER, *arguments, cwd=cwd, **WORKERS)


def checkpoints():
    return made(
        "quantized-checkpoints",
        lambda folder: by_their_libraries("make", folder, cwd=folder),
        digest(MAKER, QUANTIZERS),
    )


@pytest.mark.parametrize("stack", [OLDEST, TODAY], ids=str)
def test_models_that_we_quantize(stack):
    stack.check("quantized", *() if stack is TODAY else ("-k", "each_family or init_inference or from_a_checkpoint"))


def test_checkpoints_need_no_library_and_ours_load_without_us(tmp_path):
    saved = tmp_path / "saved"
    folders = {"CHECKPOINTS": checkpoints(), "SAVED": saved}
    TODAY.check("repacked", "-k", "test_from_files", **folders)
    by_their_libraries("logits", *saved.iterdir(), cwd=tmp_path)
    TODAY.check("repacked", "-k", "test_saved", **folders)


def test_checkpoints_as_transformers_loads_them(tmp_path):
    # Behind the stack's own packages, so that its torch and its transformers come first. They need their own numpy.
    theirs = site_packages(their_environment())
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.path.append({str(theirs)!r})")
    (tmp_path / "numpy").symlink_to(theirs / "numpy")
    WITH_QUANTIZERS.check(
        "repacked", "-k", "test_as_transformers", CHECKPOINTS=checkpoints(), PYTHONPATH=tmp_path, **WORKERS
    )


# One of each generation, which differ in the instruction.
@pytest.mark.parametrize(
    "arch",
    ["gfx942", "gfx1100", *(pytest.param(arch, marks=pytest.mark.full) for arch in ("gfx90a", "gfx1030", "gfx1201"))],
)
def test_every_arch_multiplies_four_bytes_at_a_time(arch):
    library = LATEST.cli_json("build", INTEGERS, f"--arch={arch}")["libraries"][INTEGERS]
    gemvs = [code for name, code in instructions(library).items() if "product_rows" in name]
    assert len(gemvs) == 12 and all(sum("dot4" in word for word in code) >= 32 for code in gemvs)
    assert not any(scratch for _, scratch in kernel_resources(library).values())
    assert gemv_costs(library)["rows", "int4", 1][0] <= 60


def test_bench_takes_weights():
    result = TODAY.run("ds-rocm-compat", "bench", "--layers=1", "--weights=INT4", HF_HUB_OFFLINE=1)
    assert "int4 weights, on the fused route" in result.stdout and "now have 4-bit weights" in result.stderr


def test_the_example_chats_in_4_bits():
    result = TODAY.run(
        "python", CHECKOUT / "examples/chat_in_4_bits.py", "What is the capital of France?", "--tokens=8"
    )
    assert "Paris" in result.stdout
    assert "210 linear layers now have 4-bit weights" in result.stderr and "own code" not in result.stderr
