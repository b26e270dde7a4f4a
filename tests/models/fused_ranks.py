"""fused_ranks.py FOLDER RANK RANKS: the fused route on a model that is split over the rig's GPUs."""

import contextlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import host_group
import torch
from tiny_models import FAMILIES, assert_close, call, engine_of, fused_steps, generate, logits, model, route_of, tokens

import ds_rocm_compat
from ds_rocm_compat.models.fused import decoder

# DeepSpeed 0.14 splits an MLP in multiples of 64.
SIZES = {
    "hidden_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "intermediate_size": 256,
}


def split_pair(family, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    plain = model(family, **SIZES | settings)
    fast = engine_of(plain, dtype, tensor_parallel={"tp_size": ranks}).module
    assert route_of(fast) == "split", family
    return plain, fast


def compare(plain, fast, batch, is_fused=True):
    ids, mask = tokens(batch, 8), torch.ones(batch, 8, dtype=torch.long)
    mask[-1, 2] = 0
    logits(fast, ids[:, :6], mask=mask[:, :6])
    with fused_steps(exactly=3 * is_fused, prompts=int(is_fused)):
        got = logits(fast, ids, mask=mask)
    assert_close(got[mask.bool()], logits(plain, ids, mask=mask)[mask.bool()], fast.dtype)


def each_family():
    for family in sorted(set(FAMILIES) - {"gpt2"}):
        plain, fast = split_pair(family)
        compare(plain, fast, 2)
        with fused_steps(at_least=3):
            assert generate(fast, ids := tokens(1, 5)).equal(generate(plain, ids)), family


def biases_and_torchs_matmuls():
    with mock.patch.object(decoder, "MOST_READS", 0):
        plain, fast = split_pair("llama", torch.bfloat16, attention_bias=True, mlp_bias=True)
    for batch in (1, 5):
        compare(plain, fast, batch)


def on_the_last_rank(change):
    return change if rank == ranks - 1 else contextlib.nullcontext()


def one_rank_decides_for_all():
    def out_of_memory(*given, **named):
        raise torch.cuda.OutOfMemoryError("HIP out of memory.")

    def wrong(*given, **named):
        return [state.roll(1, -1) for state in run(*given, **named)]

    (plain, fast), run = split_pair("llama"), decoder.Decoder.run
    with on_the_last_rank(mock.patch.object(decoder.Decoder, "run", out_of_memory)):
        compare(plain, fast, 1, is_fused=False)
    compare(plain, fast, 1)
    hook = (
        fast.model.layers[1].mlp.register_forward_hook(lambda *given: None) if rank == 0 else contextlib.nullcontext()
    )
    with hook:
        compare(plain, fast, 1, is_fused=False)
    compare(plain, fast, 1)
    with on_the_last_rank(mock.patch.object(decoder.Decoder, "run", wrong)):
        compare(plain, fast, 2, is_fused=False)
    compare(plain, fast, 1, is_fused=False)
    with on_the_last_rank(mock.patch.dict(os.environ, DS_ROCM_COMPAT_FUSED="0")):
        compare(*split_pair("llama"), 1, is_fused=False)


def a_model_that_was_split_without_the_kernels():
    plain = model("llama", **SIZES)
    fast = engine_of(plain, replace_with_kernel_inject=False, tensor_parallel={"tp_size": ranks}).module
    assert "was not split by" in str(ds_rocm_compat.accelerate(fast))
    compare(plain, fast, 1, is_fused=False)


def a_quantized_model_stays_whole():
    ds_rocm_compat.accelerate(made := model("llama", **SIZES).half(), weights="int8")
    wanted = logits(made, ids := tokens(1, 7))
    assert_close(
        logits(engine_of(made, torch.float16, tensor_parallel={"tp_size": ranks}).module, ids), wanted, torch.float16
    )


def costs_of_a_token(layers):
    body, ids = split_pair("llama", num_hidden_layers=layers)[1].model, tokens(1, 1)
    cache = call(body, ids, call(body, tokens(1, 4))[1])[1]
    launches, sums = torch.rig_gpu.launch_count(), host_group.ThroughTheHost.sums
    call(body, ids, cache)
    return torch.rig_gpu.launch_count() - launches, host_group.ThroughTheHost.sums - sums


rank, ranks = map(int, sys.argv[2:])
host_group.join(Path(sys.argv[1]), rank, ranks)
with torch.no_grad():
    each_family()
    biases_and_torchs_matmuls()
    one_rank_decides_for_all()
    a_model_that_was_split_without_the_kernels()
    a_quantized_model_stays_whole()
    one, two = costs_of_a_token(1), costs_of_a_token(2)
launches, sums = two[0] - one[0], two[1] - one[1]
print(json.dumps({"launches in a layer": launches, "sums in a layer": sums, "other sums": one[1] - sums}))
