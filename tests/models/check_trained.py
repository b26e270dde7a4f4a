"""Trained models."""

import pytest
import torch
from tiny_models import assert_close, engine_of, fused_steps, generate, logits, route_of, tokens
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_smollm_gives_the_plain_models_tokens(dtype):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, plain = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name).float()
    ids = tokenizer("Monday, Tuesday, Wednesday,", return_tensors="pt").input_ids
    engine = engine_of(plain, dtype)
    generate(engine, ids[:, :2], steps=1)  # proves the kernels for prompts
    with fused_steps(exactly=3, prompts=1):
        text = generate(engine, ids)
    assert text.equal(generate(plain, ids))
    assert "Thursday, Friday" in tokenizer.decode(text[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_distilgpt2_raises_no_false_alarm(dtype, capfd):
    engine = engine_of(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), dtype)
    with fused_steps(exactly=1):
        generate(engine, tokens(1, 4), steps=3)
    assert "own code" not in capfd.readouterr().err


def test_distilbert_scores_as_the_plain_model():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    plain = AutoModelForSequenceClassification.from_pretrained(name)
    fast = engine_of(plain).module
    texts = AutoTokenizer.from_pretrained(name)(["Superb!", "A dull, joyless film."], padding=True, return_tensors="pt")
    wanted = plain(texts.input_ids, texts.attention_mask).logits
    assert route_of(fast) == "layers" and wanted.softmax(-1)[0, 1] > 0.999
    assert_close(fast(texts.input_ids.cuda(), texts.attention_mask.cuda()).logits, wanted)


def test_distilgpt2_on_deepspeeds_layers(monkeypatch):
    monkeypatch.setenv("DS_ROCM_COMPAT_FUSED", "0")
    plain, ids = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), tokens(2, 7)
    fast = engine_of(plain).module
    assert route_of(fast) == "layers"
    assert_close(logits(fast, ids), logits(plain, ids))
