"""The inference-v2 engine. check_engine.py runs inside each stack."""

import re

import pytest
from rig.store import call, made
from stacks import CHECKOUT, CLUSTER, LATEST, NEWEST, OLDEST, TODAY

from ds_rocm_compat.ops import EXPERTS, RAGGED

FULL = pytest.mark.full


@pytest.mark.parametrize(
    "stack",
    [
        OLDEST,
        TODAY,
        *(pytest.param(stack, marks=FULL) for stack in (OLDEST.but(deepspeed="0.14.0"), CLUSTER, NEWEST, LATEST)),
    ],
    ids=str,
)
def test_the_engine_equals_transformers(stack):
    stack.check("engine", TORCHDYNAMO_DISABLE=1)  # some releases import code that torch.compile decorates


@FULL
def test_a_cache_of_more_than_4_gb():
    NEWEST.check("engine", "-k", "beyond_32_bits", WITH_LARGE_CACHE=1)


@pytest.mark.parametrize("stack", [TODAY, pytest.param(OLDEST, marks=FULL)], ids=str)
def test_the_example_serves_transformers_tokens(stack):
    assert stack.run("python", CHECKOUT / "examples/serve.py").stdout.endswith("the same as those of transformers.\n")


@pytest.mark.parametrize("stack", [TODAY, pytest.param(OLDEST, marks=FULL)], ids=str)
def test_tensor_parallelism(stack, tmp_path):
    for errors in stack.ranks(2, "two_ranks.py", tmp_path, "engine"):
        assert len(errors) >= 4 and max(errors.values()) < 12 * 2**-10, errors


@pytest.mark.parametrize("stack", [OLDEST, pytest.param(LATEST, marks=FULL)], ids=str)
def test_the_engines_ops_verify(stack):
    assert stack.cli_json("verify", RAGGED, EXPERTS, status=None)["failures"] == []


def mii_packages():
    """As the manual says to install it."""
    needs = re.search(r"pip install (accelerate .*)", (CHECKOUT / "docs/engine.md").read_text())[1]

    def install(folder):
        pip = (f"{NEWEST.variables['VIRTUAL_ENV']}/bin/pip", "install", "--target", folder)
        call(*pip, "--no-deps", "deepspeed-mii==0.3.3", "accelerate")  # which would bring a torch
        call(*pip, *needs.split()[1:])

    return made("pypi/mii", install, stamp=needs)


@FULL
def test_mii():
    code = """
        import mii, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # the rig has no RCCL
        pipe = mii.pipeline("HuggingFaceTB/SmolLM2-135M-Instruct")
        print(*pipe(["The capital of France is", "One, two, three, four,"], max_new_tokens=1, do_sample=False), sep=",")
    """
    assert NEWEST.python(code, PYTHONPATH=mii_packages()).stdout.splitlines()[-1] == " Paris, five"
