"""fused_prompt_memory.py TOKENS...: the most bytes that a prompt of each length takes, without and with padding."""

import json
import sys

import deepspeed
import torch
import transformers
from peaks import peak_of

sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=8, max_position_embeddings=10000, **sizes)
plain = transformers.LlamaForCausalLM(config).eval()
model = deepspeed.init_inference(plain, dtype=torch.float32, replace_with_kernel_inject=True).module


def peak(tokens, padding):
    ids = torch.ones(1, tokens, dtype=torch.long, device="cuda")
    mask = (torch.arange(tokens, device="cuda") >= padding)[None]
    return peak_of(model, ids, attention_mask=mask)


peak(5, 0), peak(5, 2)  # the first of each kind also runs the model's own code
print(json.dumps([[peak(int(tokens), padding) for tokens in sys.argv[1:]] for padding in (0, 2)]))
