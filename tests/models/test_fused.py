"""The fused route. The check_*.py files run inside each stack."""

import re

import pytest
from rig.registries import conda_env
from rig.rocm_torch import site_packages
from rig.store import call, made
from stacks import APPS_PINS, CHECKOUT, CORNERS, LATEST, NEWEST, OLDEST, TODAY

FULL = pytest.mark.full
RELEASES = [
    OLDEST.but(transformers="4.31.0"),
    OLDEST,
    NEWEST,
    NEWEST.but(gpu="gfx1100", transformers="4.57.1"),
    TODAY,
    pytest.param(NEWEST.but(transformers="4.31.0"), marks=FULL),
    pytest.param(TODAY.but(gpu="gfx1100", torch="2.9"), marks=FULL),
    *(
        pytest.param(NEWEST.but(transformers=version), marks=FULL)
        for version in "4.34.1 4.36.2 4.37.2 4.42.4 4.49.0 4.53.0 4.55.4 5.0.0 5.17.0".split()
    ),
]


@pytest.mark.parametrize("stack", RELEASES, ids=str)
def test_every_family_however_it_is_used(stack):
    stack.check("families", "check_prompts.py", "check_ownership.py")


def launches(layers, prompts, tokens):
    """Each step also has a kernel before the layers, and one after them."""
    return prompts * (6 * layers + 2) + tokens * (5 * layers + 2)


@pytest.mark.parametrize("stack", [*CORNERS, LATEST, *APPS_PINS], ids=str)
def test_the_example_generates_the_plain_models_tokens(stack):
    code = "import runpy, sys, torch; print(runpy.run_path(sys.argv[1])['main'](), torch.rig_gpu.launch_count())"
    result = stack.python(code, CHECKOUT / "examples/generate_like_xtts.py")
    *_, verdict, figures = result.stdout.splitlines()
    assert verdict == "The 32 tokens are the same as those of the plain fp32 model."
    assert figures == f"0 {launches(layers=6, prompts=1, tokens=31)}"
    assert re.findall("ds-rocm-compat: (.*(?:route|own code).*)", result.stderr) == ["GPT2Model takes the fused route"]


def coqui_packages():
    """coqui-tts and its needs, less torch, which the stack has."""

    needs = "anyascii coqpit-config fsspec inflect librosa matplotlib num2words numpy<2 pysbd six tensorboard"

    def install(folder):
        pip = (f"{TODAY.variables['VIRTUAL_ENV']}/bin/pip", "install", "--target", folder)
        call(
            *pip, "--no-deps", "coqui-tts==0.28.0", "coqui-tts-trainer", "ko-speech-tools", "monotonic-alignment-search"
        )
        call(*pip, *needs.split())
        audio = conda_env("torchaudio-2.6.0", "torchaudio==2.6.0", "pytorch-cpu==2.6.0", "python=3.11")
        for item in site_packages(audio).iterdir():
            if item.name.startswith(("torchaudio", "torio")):
                (folder / item.name).symlink_to(item)

    return made("pypi/coqui-tts", install, stamp=needs)


# With transformers 5.27.1, this coqui-tts fails even without DeepSpeed.
@pytest.mark.parametrize("transformers", ["5.18.0", pytest.param("4.57.1", marks=FULL)])
def test_xtts_in_a_spawned_child(transformers):
    report = NEWEST.but(transformers=transformers).script("coqui_child", PYTHONPATH=coqui_packages())
    assert "takes the fused route" in report["output"] and "own code" not in report["output"]
    for result, prompts in ((report["inference"], 2), (report["inference_stream"], 1)):  # one reads the codes again
        assert result["same_codes"] and result["error"] < 1e-3
        assert result["launches"] == launches(2, prompts, tokens=5) + 6 * 2  # six tokens are sampled


def test_bench_reports_both_models():
    report = NEWEST.cli_json("bench", "--layers=1", HF_HUB_OFFLINE=1)
    assert report["fused"] and report["machine"]["arch"].startswith("gfx942")
    assert [row["work"] for row in report["results"]] == ["forward", "generate"]
    assert all(row["speedup"] == row["plain_ms"] / row["accelerated_ms"] > 0 for row in report["results"])
