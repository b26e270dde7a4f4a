"""prompt_memory.py TOKENS...: the most bytes that attention over a prompt of each length takes, with grouped keys."""

import json
import sys

import torch
from deepspeed.ops.op_builder import InferenceBuilder
from peaks import peak_of

HEADS, HEAD_SIZE, NONE = 2, 16, torch.empty(1)
op = InferenceBuilder().load()


def peak(tokens, masked):
    qkv = torch.randn(1, tokens, (HEADS + 2) * HEAD_SIZE, device="cuda")
    mask = torch.zeros(1, 1, 1, tokens, device="cuda") if masked else NONE
    op.release_workspace()
    arguments = qkv, mask, -1, False, False, HEADS, 1, 0.5, True, False, 0, False, 0, 1, NONE, 1e4, True, None, None
    return peak_of(op.softmax_context_fp32, *arguments)


print(json.dumps([[peak(int(tokens), masked) for tokens in sys.argv[1:]] for masked in (False, True)]))
