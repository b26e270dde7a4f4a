"""Checkpoints of other libraries, in the folder CHECKPOINTS, give the logits that those libraries computed."""

import os
from pathlib import Path

import deepspeed
import pytest
import torch
import transformers
from check_quantized import layers_of, plain_model, quantized
from tiny_models import assert_close, call, fused_steps, logits, route_of
from transformers import Qwen2ForCausalLM

import ds_rocm_compat
from ds_rocm_compat.messages import CompatError

ROOT = Path(os.environ["CHECKPOINTS"])
SUPPORTED = "w4a16 w4a16-asymmetric w8a16 gptq gptq-asymmetric gptq-8 awq".split()
OTHERS = {"w8a8": "its activations are quantized too", "gptq-act-order": "act-order"}


def assert_as_its_library(made, name):
    ids, wanted = torch.load(ROOT / name / "logits.pt")
    logits(made, ids[:, :6])
    with fused_steps(exactly=4, prompts=1):
        got = logits(made, ids)
    # gptqmodel computes in bf16 on the CPU.
    assert_close(got, wanted.float(), torch.float16 if name.startswith("w") else torch.bfloat16)
    assert len(layers_of(made)) == 7


def from_files(name, **options):
    with torch.device("meta"):
        empty = Qwen2ForCausalLM(transformers.AutoConfig.from_pretrained(ROOT / name))
    files = {"type": "ds_model", "checkpoints": [str(ROOT / name / "model.safetensors")], "version": 1.0}
    return deepspeed.init_inference(empty.eval(), checkpoint=files, **options).module


@pytest.mark.parametrize("name", SUPPORTED)
def test_from_files(name):
    assert_as_its_library(from_files(name), name)


@pytest.mark.parametrize(("name", "cause"), OTHERS.items())
def test_from_files_other_variants_raise(name, cause):
    with pytest.raises(CompatError, match=cause):
        from_files(name)


def test_from_files_or_rounded_models_are_saved():
    """test_quantized.py has transformers load these without us."""
    mixed = from_files("w8a16")
    ds_rocm_compat.accelerate(mixed, weights="int4")  # the head
    models = {
        "int4": quantized(plain_model("llama").half()),
        "asymmetric": from_files("gptq-asymmetric"),
        "mixed": mixed,
    }
    for name, made in models.items():
        made.save_pretrained(Path(os.environ["SAVED"], name))
        torch.save(made, Path(os.environ["SAVED"], name, "ours.pt"))
        assert not hasattr(made.config, "quantization_config")


def test_saved_models_gave_our_logits():
    folders = list(Path(os.environ["SAVED"]).iterdir())
    assert len(folders) == 3
    for folder in folders:
        ids, wanted = torch.load(folder / "logits.pt")
        assert_close(logits(torch.load(folder / "ours.pt", weights_only=False), ids), wanted.float(), torch.float16)


@pytest.mark.parametrize("name", SUPPORTED)
def test_as_transformers_loads_them(name):
    made = transformers.AutoModelForCausalLM.from_pretrained(ROOT / name)
    if name == "w4a16":
        deepspeed.init_inference(made, replace_with_kernel_inject=True)
    else:
        assert ds_rocm_compat.accelerate(made.cuda()).is_fused
    assert_as_its_library(made, name)
    assert not made._forward_pre_hooks and made.half().cpu().device.type == "cpu"


@pytest.mark.parametrize(("name", "cause"), OTHERS.items())
def test_as_transformers_loads_other_variants_they_keep_their_code(name, cause, capfd):
    made = transformers.AutoModelForCausalLM.from_pretrained(ROOT / name)
    assert not ds_rocm_compat.accelerate(made).is_fused and cause in capfd.readouterr().err
    ids, wanted = torch.load(ROOT / name / "logits.pt")
    assert route_of(made) == "untouched"
    assert_close(call(made, ids)[0], wanted.float(), torch.bfloat16)


def test_as_transformers_loads_them_beside_a_model_that_keeps_its_code():
    parts = [transformers.AutoModelForCausalLM.from_pretrained(ROOT / name).cuda() for name in ("w8a8", "w4a16")]
    report = ds_rocm_compat.accelerate(torch.nn.ModuleList(parts))
    assert [route.is_fused for route in report.routes] == [False, True]
    assert_as_its_library(parts[1], "w4a16")
