"""faulty_attention.py FAULT: puts a reported fault of AOTriton's into torch's attention, and reports what fails."""

import json
import sys

import torch
from deepspeed.ops.op_builder import InferenceBuilder

from ds_rocm_compat.builders.loading import OwnBuilder
from ds_rocm_compat.verify.registry import cases_of
from ds_rocm_compat.verify.worker import run_case

fault, calls = sys.argv[1], []


def attend(queries, keys, values, mask=None, dropout=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    calls.append(1)
    device, has_gaps = queries.device, values.stride(2) != values.size(3)
    queries, keys, values, mask = (None if each is None else each.cpu() for each in (queries, keys, values, mask))
    if torch.backends.cuda.mem_efficient_sdp_enabled():
        if fault == "one mask" and mask is not None and mask.dim() == 4:
            mask = mask[:1]
        if (fault == "gaps" and has_gaps) or (fault == "large heads" and values.size(3) > 256):
            values = values.flip(2)
    result = torch.nn.functional.scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=is_causal, scale=scale
    )
    return result.to(device)


library = torch.library.Library("aten", "IMPL")
for key in ("CUDA", "AutogradCUDA"):
    library.impl("scaled_dot_product_attention", attend, key)

failed = []
for builder in (InferenceBuilder(), OwnBuilder()):
    for case in cases_of(builder.name, False, 0):
        if case.dtype == "fp32" and case.function in ("softmax_context_fp32", "__attend__", "step"):
            failed += [f"{case.function} {case.label}"] * (run_case(builder.load(), case, 0)["status"] != "ok")

sys.path.insert(0, "models")
import tiny_models as tiny  # noqa: E402

with torch.no_grad():
    plain, fast = tiny.pair("llama")
    ids, mask = tiny.tokens(2, 8), torch.tensor([[1] * 8, [0] * 3 + [1] * 5])
    for _ in range(2):  # the first is the self-check's
        got, wanted = (tiny.logits(made, ids, mask=mask)[mask.bool()] for made in (fast, plain))
        failed += ["llama"] * (tiny.error(got, wanted) > 1e-4)
    encoder = tiny.model("bert", tiny.transformers.AutoModel, intermediate_size=256)
    failed += ["bert"] * (tiny.route_of(tiny.engine_of(encoder).module) != "layers")
print(json.dumps({"failed": failed, "calls": len(calls)}))
