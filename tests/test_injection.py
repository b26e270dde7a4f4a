"""Whole models, injected by `deepspeed.init_inference`."""

import pytest
from rig.registries import conda_env
from rig.rocm_torch import SITE_PACKAGES
from rig.store import call, made
from stacks import CHECKOUT, CORNERS, NEWEST, OLDEST, last_json

TODAY = NEWEST.but(transformers="5.27.1")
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
def test_the_example_generates_the_plain_models_tokens(stack):
    code = "import runpy, sys, torch; print(runpy.run_path(sys.argv[1])['main'](), torch.rig_gpu.launch_count())"
    *_, verdict, figures = stack.python(code, CHECKOUT / "examples/generate_like_xtts.py").stdout.splitlines()
    status, launches = map(int, figures.split())
    assert (status, verdict) == (0, "The 32 tokens are the same as those of the plain fp32 model.")
    assert launches >= 32 * 6 * 7  # tokens, layers, kernels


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


def coqui_packages():
    """coqui-tts and its needs, less torch, which the stack has."""

    def install(folder):
        pip = (f"{TODAY.variables['VIRTUAL_ENV']}/bin/pip", "install", "--target", folder)
        call(
            *pip, "--no-deps", "coqui-tts==0.28.0", "coqui-tts-trainer", "ko-speech-tools", "monotonic-alignment-search"
        )
        call(
            *pip,
            *"anyascii coqpit-config fsspec inflect librosa matplotlib num2words numpy<2 pysbd tensorboard".split(),
        )
        audio = conda_env("torchaudio-2.6.0", "torchaudio==2.6.0", "pytorch-cpu==2.6.0", "python=3.11")
        for item in (audio / SITE_PACKAGES).iterdir():
            if item.name.startswith(("torchaudio", "torio")):
                (folder / item.name).symlink_to(item)

    return made("pypi/coqui-tts", install)


# With transformers 5.27.1, this coqui-tts fails even without DeepSpeed.
@pytest.mark.parametrize("transformers", ["5.18.0", pytest.param("4.57.1", marks=pytest.mark.full)])
def test_xtts_in_a_spawned_child(transformers):
    result = NEWEST.but(transformers=transformers).script("coqui_child", PYTHONPATH=coqui_packages())
    assert result["codes"] == result["plain_codes"]
    assert result["error"] <= TOLERANCE["float32"]
    assert result["launches"] >= 2 * 8 * 2 * 7
