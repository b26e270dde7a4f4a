"""Generates text with DeepSpeed's kernels, injected exactly as Coqui XTTS injects them.

Nothing here imports ds_rocm_compat: having it installed is enough.
"""

import sys

import deepspeed
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
# `.half()` rounds the weights, with or without DeepSpeed. This text has no near tie for that to tip.
PROMPT = "The history of the steam engine begins with"


def main() -> int:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    gpt = AutoModelForCausalLM.from_pretrained(MODEL).cuda().eval()
    inputs = tokenizer(PROMPT, return_tensors="pt").to("cuda")
    settings = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    plain = gpt.generate(**inputs, **settings)[0]

    engine = deepspeed.init_inference(
        model=gpt.half(), mp_size=1, dtype=torch.float32, replace_method="auto", replace_with_kernel_inject=True
    )
    injected = engine.module.eval().generate(**inputs, **settings)[0]

    print(tokenizer.decode(injected))
    same = torch.equal(plain, injected)
    print(f"The 32 tokens {'are the same as' if same else 'DIFFER from'} those of the plain fp32 model.")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
