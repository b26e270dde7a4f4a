"""Models off the fused route, and training. The check_*.py files run inside each stack."""

import collections

import pytest
from rig.store import call, made
from stacks import CLUSTER, NEWEST, OLDEST, TESTS, TODAY

FULL = pytest.mark.full
# With the families that DeepSpeed's own code cannot read there.
RELEASES = [(OLDEST, ""), (NEWEST, "bloom gpt_neox"), (TODAY, "bloom gpt_neox")]
# With two ranks, these go to AutoTP, which splits the first kind rightly.
SPLIT = ("llama", "grouped keys", "qwen2", "gemma", "gemma2", "phi3", "clip", "t5, by a policy")
SPLIT += ("checkpoint", "checkpoint, no kernels")
WHOLE = ("persimmon", "olmo2", "fails on one rank")


@pytest.mark.parametrize(("stack", "unreadable"), RELEASES, ids=str)
def test_every_family_and_setting_takes_its_route(stack, unreadable):
    stack.check("routes", UNREADABLE=unreadable)


@FULL
@pytest.mark.parametrize(("stack", "unreadable"), RELEASES, ids=str)
def test_many_more_draws(stack, unreadable):
    stack.check("routes", "-k", "drawn", UNREADABLE=unreadable, DRAWS=400)


@pytest.mark.parametrize("stack", [OLDEST, pytest.param(NEWEST, marks=FULL), TODAY], ids=str)
def test_what_apps_do(stack):
    stack.check("layers", DS_ROCM_RIG_GPUS=f"{stack.gpu},{stack.gpu}")


@pytest.mark.parametrize(
    "stack", [TODAY, *(pytest.param(stack, marks=FULL) for stack in (OLDEST, CLUSTER, NEWEST))], ids=str
)
def test_training_and_the_hybrid_engine(stack):
    stack.check("training", TORCHDYNAMO_DISABLE=1)  # ZeRO imports code that torch.compile decorates


@FULL
@pytest.mark.parametrize("stack", [OLDEST, CLUSTER, NEWEST], ids=str)
def test_offloading_to_a_disk(stack):
    stack.check("offload", TORCHDYNAMO_DISABLE=1)


@pytest.mark.parametrize(
    ("stack", "unreadable"), [pytest.param(*row, marks=() if row[0] is TODAY else FULL) for row in RELEASES], ids=str
)
def test_tensor_parallelism(stack, unreadable, tmp_path):
    routes = dict.fromkeys((*SPLIT, *unreadable.split()), "split") | dict.fromkeys(WHOLE, "untouched")
    routes["bloom" if stack is TODAY else "clip"] = "untouched"  # AutoTP gets it wrong with this transformers
    for name, result in (item for report in stack.ranks(2, "two_ranks.py", tmp_path) for item in report.items()):
        assert result["route"] == routes.get(name, "layers") and result["error"] < 1e-4, (name, result)
        assert "joined" in name or (result["share"] == 1) == (result["route"] == "untouched"), (name, result)


# Those that the test cannot shrink, or that do not run from their default configuration.
NO_SMALL_MODEL = """
    blt dots3_note dots3_note_text gemma3n gemma4_assistant gemma4_unified_assistant musicgen musicgen_melody
    qwen4_exp qwen4_exp_text
""".split()
NO_SMALL_MODEL_IN_4 = """
    cpmant dbrx emu3 jamba llama4 llama4_text mega mllama musicgen musicgen_melody open-llama phi4_multimodal qdqbert
    speech_to_text_2 transfo-xl xlm-prophetnet zamba
""".split()


@FULL
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("stack", [NEWEST, TODAY], ids=str)
def test_every_causal_lm_is_right_or_refused(stack, ranks, tmp_path):
    for report in stack.ranks(ranks, "every_model.py", tmp_path, ranks):
        print(stack, ranks, collections.Counter(outcome for outcome, _ in report.values()))
        print({kind: why[:200] for kind, (outcome, why) in report.items() if outcome == "no small model"})
        fine = ("fused", "layers", "split", "untouched", "refused")
        others = {kind: row for kind, row in report.items() if row[0] not in fine}
        assert {kind: row for kind, row in others.items() if row[0] != "no small model"} == {}
        assert others.keys() <= set(NO_SMALL_MODEL if stack is TODAY else NO_SMALL_MODEL_IN_4) and len(report) > 100


def accelerate():
    pip = (f"{TODAY.variables['VIRTUAL_ENV']}/bin/pip", "install", "--no-deps", "--target")
    return made("pypi/accelerate", lambda folder: call(*pip, folder, "accelerate"))


@pytest.mark.parametrize("stack", [pytest.param(NEWEST, marks=FULL), TODAY], ids=str)
def test_models_as_users_load_them(stack):
    stack.check("loading", DS_ROCM_RIG_GPUS=f"{stack.gpu},{stack.gpu}", PYTHONPATH=accelerate())


@pytest.mark.parametrize("stack", [NEWEST, *(pytest.param(stack, marks=FULL) for stack in (OLDEST, CLUSTER))], ids=str)
def test_the_optimizers_step_as_torchs_do(stack):
    stack.check("optimizers", TORCHDYNAMO_DISABLE=1)


def test_trained_models():
    TODAY.check("trained")


def run_in_models(stack, code, **settings):
    return stack.python(
        f"from tiny_models import *\ntorch.set_grad_enabled(False)\n{code}", cwd=TESTS / "models", **settings
    )


def without(fixes, stack, code):
    dropped = f"hook.WATCHED = {{name: each for name, each in hook.WATCHED.items() if each not in {fixes.split()}}}"
    lines = ["import ds_rocm_compat.hook as hook", dropped, "from tiny_models import *", code]
    return stack.python("\n".join(lines), cwd=TESTS / "models", DS_ROCM_COMPAT_FUSED=0)


def test_a_setting_is_dropped_without_the_fix():
    code = """
plain, fast = pair("gpt_neox", use_parallel_residual=False, intermediate_size=256)
ids = tokens(1, 6)
print(error(fast(ids.cuda())[0], plain(ids)[0]))
"""
    assert float(without("inference-engine injected-layers", OLDEST, code).stdout.split()[-1]) > 0.05


def test_deepspeeds_own_llama_layer_is_wrong_without_the_residual_fix():
    code = """
plain, fast = pair("llama", num_key_value_heads=4)
layer, x = fast.model.layers[0], torch.randn(1, 5, plain.config.hidden_size).cuda()
attended, block = torch.randn_like(x), plain.model.layers[0].cuda()
wanted = x + attended + block.mlp(block.post_attention_layernorm(x + attended))
print(error(layer.mlp(attended, x, None, None), wanted.cpu()))
"""
    assert float(without("llama-residual", NEWEST, code).stdout.split()[-1]) > 0.05
    assert float(run_in_models(NEWEST, code, DS_ROCM_COMPAT_FUSED=0).stdout.split()[-1]) < 1e-4


def test_the_residual_fix_needs_no_source_text():
    code = (
        "import inspect; del inspect.getsource\nimport deepspeed.ops.transformer.inference.op_binding.residual_add as m"
    )
    again = "from ds_rocm_compat.fixes.python.residual_add import apply; print(apply(importlib.reload(m)))"
    assert NEWEST.python(f"import deepspeed, importlib; {code}\n{again}").stdout.endswith("None\n")


def test_with_no_gpu_the_cause_is_named():
    code = """
ids = tokens(1, 4)
assert torch.equal(*(generate(made, ids) for made in pair("gpt2")))
deepspeed.ops.lion.FusedLion([torch.nn.Parameter(torch.ones(2))])
"""
    said = run_in_models(NEWEST.but(gpu="none"), code, status=1).stderr
    assert "is left as it is, because torch sees no GPU" in said
    assert "This op needs a GPU, and torch sees none" in said.splitlines()[-1]
