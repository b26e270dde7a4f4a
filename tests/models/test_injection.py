"""Models off the fused route, and training. The check_*.py files run inside each stack."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from stacks import CLUSTER, NEWEST, OLDEST, TESTS, TODAY, finish, last_json

FULL = pytest.mark.full
# With the families that DeepSpeed's own code cannot read there.
RELEASES = [(OLDEST, ""), (NEWEST, "bloom gpt_neox"), (TODAY, "bloom gpt_neox")]


@pytest.mark.parametrize(("stack", "unreadable"), RELEASES, ids=str)
def test_every_family_and_setting_takes_its_route(stack, unreadable):
    stack.check("routes", UNREADABLE=unreadable)


@FULL
@pytest.mark.parametrize(("stack", "unreadable"), RELEASES, ids=str)
def test_many_more_draws(stack, unreadable):
    stack.check("routes", "-k", "drawn", UNREADABLE=unreadable, DRAWS=400)


@pytest.mark.parametrize("stack", [OLDEST, NEWEST, TODAY], ids=str)
def test_what_apps_do(stack):
    stack.check("layers", DS_ROCM_RIG_GPUS=f"{stack.gpu},{stack.gpu}")


@pytest.mark.parametrize(
    "stack", [TODAY, *(pytest.param(stack, marks=FULL) for stack in (OLDEST, CLUSTER, NEWEST))], ids=str
)
def test_training_and_the_hybrid_engine(stack):
    stack.check("training")


@pytest.mark.parametrize(("stack", "unreadable"), RELEASES, ids=str)
def test_tensor_parallelism(stack, unreadable, tmp_path):
    gpus = {"DS_ROCM_RIG_GPUS": f"{stack.gpu},{stack.gpu}", "cwd": TESTS / "models"}
    ranks = [stack.start("python", "two_ranks.py", tmp_path, rank, **gpus) for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        reports = [last_json(result) for result in pool.map(finish, ranks)]
    for name, result in (item for report in reports for item in report.items()):
        is_whole = name in ("grouped keys", "fails on one rank", *unreadable.split())
        assert result["route"] == ("untouched" if is_whole or "no kernels" in name else "layers"), name
        assert result["error"] < 1e-4 and (result["share"] == 1) == is_whole, (name, result)


def test_trained_models():
    TODAY.check("trained")


def run_in_models(stack, code, **settings):
    return stack.python(
        f"from tiny_models import *\ntorch.set_grad_enabled(False)\n{code}", cwd=TESTS / "models", **settings
    )


@pytest.mark.parametrize(
    ("fix", "family", "settings"),
    [("models.injection", "gpt_neox", {"use_parallel_residual": False, "intermediate_size": 256})],
)
def test_models_go_wrong_without_the_fix(fix, family, settings):
    code = f"""
import ds_rocm_compat.hook as hook
hook.MENDS = {{watched: ours for watched, ours in hook.MENDS.items() if ours != "{fix}"}}
from tiny_models import *
plain, fast = pair("{family}", **{settings})
ids = tokens(1, 6)
print(error(fast(ids.cuda())[0], plain(ids)[0]))
"""
    assert float(OLDEST.python(code, cwd=TESTS / "models").stdout.split()[-1]) > 0.05


def test_llama_fails_its_trial_without_the_residual_fix():
    code = """
import ds_rocm_compat.hook as hook
hook.MENDS = {watched: ours for watched, ours in hook.MENDS.items() if ours != "adapter.residual_add"}
from tiny_models import *
pair("llama", num_key_value_heads=4)
"""
    assert "layers differ from its own" in NEWEST.python(code, cwd=TESTS / "models", DS_ROCM_COMPAT_FUSED=0).stderr


def test_with_no_gpu_the_cause_is_named():
    code = """
ids = tokens(1, 4)
assert torch.equal(*(generate(made, ids) for made in pair("gpt2")))
deepspeed.ops.lion.FusedLion([torch.nn.Parameter(torch.ones(2))])
"""
    said = run_in_models(NEWEST.but(gpu="none"), code, status=1).stderr
    assert "is left as it is, because torch sees no GPU" in said
    assert "This op needs a GPU, and torch sees none" in said.splitlines()[-1]
