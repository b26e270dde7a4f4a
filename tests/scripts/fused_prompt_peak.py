"""The most bytes that a batch of prompts takes beside the weights, on the fused route and on the plain model."""

import copy
import json

import deepspeed
import torch
import transformers
from peaks import peak_of

# SmolLM's proportions: its keys and values are small beside its other activations.
sizes = {"hidden_size": 72, "intermediate_size": 192, "num_attention_heads": 9, "num_key_value_heads": 3}
plain = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=30, vocab_size=8, **sizes))
plain = plain.eval().to("cuda", torch.bfloat16)
fast = deepspeed.init_inference(copy.deepcopy(plain), dtype=torch.bfloat16, replace_with_kernel_inject=True).module


def peak(model, tokens):
    return peak_of(model, torch.ones(4, tokens, dtype=torch.long, device="cuda"))


peak(fast, 2)  # the first of its kind also runs the model's own code
print(json.dumps([peak(fast, 32), peak(plain, 32)]))
