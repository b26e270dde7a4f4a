"""Whole models on DeepSpeed's layers."""

import pytest
from stacks import CORNERS, NEWEST, OLDEST, TODAY, last_json

TOLERANCE = {"float32": 2e-5, "float16": 8 * 2**-10, "bfloat16": 8 * 2**-7}  # of the largest logit
USES = (
    "padded",
    "one_token_prompt_and_larger_batch",
    "past_the_allocated_length",
    "beams",
    "interleaved_texts",
    "hidden_states",
)


def assert_right(results):
    for scenario, result in results.items():
        assert result.get("launches", 0) >= 10, (scenario, result)
        assert result["error"] <= TOLERANCE[scenario.partition(":")[2] or "float32"], scenario


@pytest.mark.parametrize("stack", CORNERS, ids=str)
def test_distilgpt2_logits_of_a_padded_batch(stack):
    assert_right(stack.script("injected", *(f"distilgpt2:{dtype}" for dtype in TOLERANCE)))


OTHER_RELEASES = [
    pytest.param(NEWEST.but(transformers=version), marks=pytest.mark.full)
    for version in ("4.53.0", "4.55.4", "5.0.0", "5.3.0")
]


@pytest.mark.parametrize("stack", [*CORNERS, OLDEST.but(transformers="4.57.1"), TODAY, *OTHER_RELEASES], ids=str)
def test_gpt2_however_it_is_used(stack):
    assert_right(stack.script("injected", *USES))


def test_a_text_longer_than_the_default_cache():
    assert_right(TODAY.script("injected", "past_1024_tokens"))


@pytest.mark.parametrize(
    ("stack", "mend", "scenario"),
    [(OLDEST.but(transformers="4.57.1"), "injection", "padded"), (NEWEST, "residual_add", "llama:float16")],
    ids=["injected-layers", "llama-residual"],
)
def test_models_go_wrong_without_a_mend(stack, mend, scenario):
    code = f"""
        import runpy, ds_rocm_compat.hook as hook
        hook.MENDS = {{watched: ours for watched, ours in hook.MENDS.items() if ours != "adapter.{mend}"}}
        runpy.run_path("scripts/injected.py")
    """
    assert last_json(stack.python(code, scenario))[scenario]["error"] > 0.1


@pytest.mark.parametrize("stack", CORNERS, ids=str)
def test_llama_and_bert(stack):
    assert_right(stack.script("injected", *(f"llama:{dtype}" for dtype in TOLERANCE), "bert"))


@pytest.mark.parametrize(
    ("stack", "complaints"),
    [
        (
            TODAY,
            {
                "llama:float32": "transformers==4.40.2",
                "other_activation": "activation_function",
                "static_cache": "DynamicCache",
            },
        ),
        (OLDEST.but(transformers="4.49.0"), {"llama:float32": "transformers==4.40.2"}),
        (OLDEST, {"scaled_rope": "rope_scaling"}),
    ],
    ids=["today", "old-deepspeed", "rope"],
)
def test_what_cannot_work_raises_and_names_the_way_out(stack, complaints):
    for scenario, result in stack.script("injected", *complaints).items():
        assert complaints[scenario] in result["raised"]
