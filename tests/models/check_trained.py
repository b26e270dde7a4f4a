"""Trained models on the fused route."""

import pytest
import torch
from tiny_models import engine_of, fused_steps, generate
from transformers import AutoModelForCausalLM, AutoTokenizer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_smollm_gives_the_plain_models_tokens(dtype):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, plain = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name).float()
    ids = tokenizer("Monday, Tuesday, Wednesday,", return_tensors="pt").input_ids
    with fused_steps(exactly=3):
        text = generate(engine_of(plain, dtype), ids)
    assert text.equal(generate(plain, ids))
    assert "Thursday, Friday" in tokenizer.decode(text[0])
