"""model_pickles.py write|read FOLDER: pickles of an engine on each route, with the tokens and logits that it gave."""

import json
import os
import sys
from pathlib import Path

import deepspeed
import torch
import transformers

import ds_rocm_compat


def results(engine):
    ids = torch.arange(3, 9, device="cuda")[None]
    before = torch.rig_gpu.launch_count()
    output = engine.generate(
        ids, max_new_tokens=4, repetition_penalty=2.0, output_logits=True, return_dict_in_generate=True
    )
    assert torch.rig_gpu.launch_count() > before
    return output.sequences.cpu(), torch.stack(output.logits).cpu()


torch.set_grad_enabled(False)
for is_fused in (0, 1):
    path = Path(sys.argv[2], f"{is_fused}.pt")
    if sys.argv[1] == "write":
        os.environ["DS_ROCM_COMPAT_FUSED"] = str(is_fused)
        config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=4, vocab_size=96, eos_token_id=95, bos_token_id=1)
        engine = deepspeed.init_inference(
            transformers.GPT2LMHeadModel(config).eval(), dtype=torch.float32, replace_with_kernel_inject=True
        )
        torch.save((engine, results(engine)), path)
    else:
        engine, (tokens, logits) = torch.load(path, weights_only=False)
        assert type(engine.module.transformer.h[0]).__name__.startswith("GPT2" if is_fused else "DeepSpeed")
        got = results(engine)
        assert got[0].equal(tokens) and torch.allclose(got[1], logits, atol=1e-5)
print(json.dumps({"package": ds_rocm_compat.__file__}))
