"""How often a product asks for torch's BLAS handle, and its error: by default, and with determinism."""

import json

import torch
from deepspeed.ops.op_builder import InferenceBuilder

asked, torchs_handle = [], torch._C._cuda_getCurrentBlasHandle
torch._C._cuda_getCurrentBlasHandle = lambda: asked.append(1) or torchs_handle()
einsum = InferenceBuilder().load().einsum_sec_sm_ecm_fp32
left, right = torch.randn(5, 2, 3), torch.randn(5, 8)
expected, report = torch.einsum("sec,sm->ecm", left, right), []
for is_deterministic in (False, True):
    torch.use_deterministic_algorithms(is_deterministic)
    error = (einsum(left.cuda(), right.cuda()).cpu() - expected).abs().max().item()
    report.append([len(asked), error])
print(json.dumps(report))
