"""The fused route. The check_*.py files run inside each stack."""

import re
import shutil

import pytest
from rig.registries import conda_env
from rig.rocm_torch import site_packages
from rig.store import call, made
from stacks import APPS_PINS, CHECKOUT, CLUSTER, CORNERS, FUSED, INTEGERS, LATEST, NEWEST, OLDEST, TODAY

FULL = pytest.mark.full
RELEASES = [
    OLDEST.but(transformers="4.31.0"),
    OLDEST,
    pytest.param(NEWEST, marks=FULL),
    NEWEST.but(gpu="gfx1100", transformers="4.57.1"),
    TODAY,
    pytest.param(NEWEST.but(transformers="4.31.0"), marks=FULL),
    pytest.param(TODAY.but(gpu="gfx1100", torch="2.9"), marks=FULL),
    *(
        pytest.param(NEWEST.but(transformers=version), marks=FULL)
        for version in "4.34.1 4.36.2 4.37.2 4.42.4 4.49.0 4.53.0 4.55.4 5.0.0 5.17.0".split()
    ),
]


# These depend on the kernels and the wave size, and not on the release of transformers.
NUMBERS = "each_dtype or outgrows or torchs_products"


@pytest.mark.parametrize("stack", RELEASES, ids=str)
def test_every_family_however_it_is_used(stack):
    selection = () if stack in (OLDEST, TODAY) else ("-k", f"not ({NUMBERS})")
    stack.check("families", "check_prompts.py", "check_ownership.py", "check_guards.py", *selection)


LOOP_RELEASES = [
    NEWEST,
    RELEASES[3],
    TODAY,
    *(
        pytest.param(NEWEST.but(transformers=version), marks=FULL)
        for version in "4.53.0 4.55.4 4.56.2 5.0.0 5.17.0".split()
    ),
]


@pytest.mark.parametrize("stack", LOOP_RELEASES, ids=str)
def test_our_loop_under_generate(stack):
    stack.check("loop", *() if stack is RELEASES[3] else ("check_loop_guards.py",))


FAULT = 'int fault = getenv("PLANTED_FAULT") ? atoi(getenv("PLANTED_FAULT")) : 0;\n'
PLANTS = [
    ("kernels/gemv/gemv.h", "#pragma once\n", "#pragma once\n#include <cstdlib>\n"),
    ("kernels/gemv/gemv.h", "    SplitWorkspace* workspace;", f"    SplitWorkspace* workspace;\n{FAULT}"),
    ("kernels/attention/attention.h", "    Array out;\n", f"    Array out;\n{FAULT}int layer;"),
    (
        "decoder/decoder.h",
        "attend(attention, call_.stream);",
        "attention.layer = call_.steps[index].layer, attend(attention, call_.stream);",
    ),
    (
        "kernels/attention/one_query.h",
        "g) * a.heads.size + i, merged.result()",
        "g) * a.heads.size + i, a.fault == 1 && a.layer ? 0 : merged.result()",
    ),
    ("kernels/gemv/by_rows.h", "operand.add_products(", "if (p.fault != 2 || k != 4096 - 8) operand.add_products("),
    (
        "kernels/attention/one_query.h",
        "sight[u] = slot < end",
        "sight[u] = slot < end && (slot % 32 != 9 || a.fault != 4 + 2 * (gridDim.y > 1) + (G > 1))",
    ),
]


def test_the_self_check_catches_planted_faults(tmp_path):
    for folder in ("src", "csrc", "patches"):
        shutil.copytree(CHECKOUT / folder, tmp_path / folder)
    for name, old, new in PLANTS:
        path = tmp_path / "csrc" / name
        assert path.read_text().count(old) == 1, old
        path.write_text(path.read_text().replace(old, new))
    TODAY.check("planted_faults", PYTHONPATH=tmp_path / "src")


@pytest.mark.parametrize(
    ("stack", "ranks"),
    [(TODAY, 2), *(pytest.param(*row, marks=FULL) for row in ((TODAY, 4), (OLDEST, 2), (OLDEST, 4), (CLUSTER, 2)))],
    ids=str,
)
def test_each_rank_runs_its_shards(stack, ranks, tmp_path):
    stack.cli_json("build", FUSED, INTEGERS)
    for report in stack.ranks(ranks, "fused_ranks.py", tmp_path, ranks):
        assert report == {"launches in a layer": 7, "sums in a layer": 2, "other sums": 1}


def test_accelerate_needs_no_deepspeed():
    code = """
        import sys
        sys.modules["deepspeed"] = None
        import ds_rocm_compat
        assert not {"torch", "logging"} & sys.modules.keys()
        import torch, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").cuda()
        generate = lambda: model.generate(torch.tensor([[15496, 11]]).cuda(), max_new_tokens=3).tolist()
        wanted = generate()
        assert ds_rocm_compat.accelerate(model).is_fused and generate() == wanted
        print(torch.rig_gpu.launch_count())
    """
    result = TODAY.python(code)
    assert int(result.stdout) == launches(layers=6, prompts=1, tokens=2, checked_rows=2 + 1) + launches_of_greedy_loop(
        6, 3
    )
    assert "own code" not in result.stderr


@FULL
def test_pickles_of_format_1_load(tmp_path):
    call("git", "archive", "-o", tmp_path / "old.tar", "783336fcf89406aad6df1c82e0fef76804c77ace", cwd=CHECKOUT)
    shutil.unpack_archive(tmp_path / "old.tar", tmp_path)
    assert NEWEST.script("model_pickles", "write", tmp_path, PYTHONPATH=tmp_path / "src")["package"].startswith(
        str(tmp_path)
    )
    assert NEWEST.script("model_pickles", "read", tmp_path)["package"].startswith(str(CHECKOUT))


def launches(layers, prompts, tokens, checked_rows=4 + 1):
    """Each call also has a kernel before the layers, and a final norm. A prompt has its first norm apart, and four
    kernels in a layer beside torch's. The self-check copies rows of each branch."""
    return prompts * (4 * layers + 3) + tokens * (5 * layers + 2) + checked_rows * 2 * layers


def launches_of_greedy_loop(layers, tokens):
    """What our loop adds: two for each token and for each trial of the sampler, the head's self-check, and the head."""
    return 2 * (tokens + 2) + (5 * layers + 3) + (tokens - 3)


@pytest.mark.parametrize(
    "stack", [*CORNERS, APPS_PINS[0], *(pytest.param(stack, marks=FULL) for stack in (LATEST, APPS_PINS[1]))], ids=str
)
def test_the_example_generates_the_plain_models_tokens(stack):
    code = "import runpy, sys, torch; print(runpy.run_path(sys.argv[1])['main'](), torch.rig_gpu.launch_count())"
    result = stack.python(code, CHECKOUT / "examples/generate_like_xtts.py")
    *_, verdict, figures = result.stdout.splitlines()
    assert verdict == "The 32 tokens are the same as those of the plain fp32 model."
    has_loop = stack.torch != OLDEST.torch  # whose transformers is older than 4.52
    assert figures == f"0 {launches(layers=6, prompts=1, tokens=31) + has_loop * launches_of_greedy_loop(6, 32)}"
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
    # The first also reads the codes again. Each prompt is of a new kind, but the tokens are checked only once.
    # Six tokens are drawn, with two kernels each. `inference` takes our loop, which tries its sampler four times.
    ways = (report["inference"], 2, 4 + 1 + 4, 6 + 4), (report["inference_stream"], 1, 4, 6)
    for result, prompts, checked_rows, draws in ways:
        assert result["same_codes"] and result["error"] < 1e-3
        assert result["launches"] == launches(2, prompts, 5, checked_rows) + 2 * draws


def test_bench_reports_both_models():
    report = NEWEST.cli_json("bench", "--layers=1", HF_HUB_OFFLINE=1)
    assert report["fused"] and report["machine"]["arch"].startswith("gfx942")
    assert [row["work"] for row in report["results"]] == ["forward", "generate"]
    assert all(row["speedup"] == row["plain_ms"] / row["accelerated_ms"] > 0 for row in report["results"])
