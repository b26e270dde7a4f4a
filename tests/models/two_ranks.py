"""two_ranks.py FOLDER RANK [engine]: tensor parallelism over two of the rig's GPUs. Sums go by gloo, on loopback."""

import copy
import json
import sys
import types
from pathlib import Path

import host_group
import pytest
import torch
import torch.distributed as dist
import transformers
from engines import AVAILABLE, built, plain_model, worst_error
from tiny_models import engine_of, error, generate, logits, model, route_of, tokens
from transformers import CONFIG_MAPPING

from ds_rocm_compat.messages import CompatError
from ds_rocm_compat.models.engines import splitting
from ds_rocm_compat.models.injected import proof

# DeepSpeed 0.14 splits an MLP in multiples of 64.
GROUPED = {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
MODELS = {
    "gpt2": ("gpt2", {}),
    "llama": ("llama", {"num_key_value_heads": 4}),
    "grouped keys": ("llama", GROUPED),
    "opt": ("opt", {"ffn_dim": 256}),
    "gptj": ("gptj", {"rotary_dim": 8}),
    "gpt_neo": ("gpt_neo", {"attention_types": [[["global", "local"], 1]]}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 256}),
    "bloom": ("bloom", {}),
    "persimmon": ("persimmon", {"intermediate_size": 128}),
    **{name: (name, GROUPED) for name in ("qwen2", "gemma", "gemma2", "phi3", "olmo2") if name in CONFIG_MAPPING},
}


def share_of(fast, plain):
    return sum(weight.numel() for weight in fast.parameters()) / sum(weight.numel() for weight in plain.parameters())


def compare(family, settings, checkpoint=None, parallel=None, **options):
    """`checkpoint` makes one of the plain model."""
    torch.manual_seed(0)
    plain = given = model(family, **settings)
    ids, mask = tokens(2, 9), torch.ones(2, 9, dtype=torch.long)
    mask[1, 2:4] = 0
    generate(plain, ids)  # which leaves a cache in Gemma
    if checkpoint:
        options["checkpoint"] = checkpoint(plain)
        with torch.device("meta"):
            given = type(plain)(plain.config).eval()
    fast = engine_of(given, tensor_parallel=parallel or {"tp_size": 2}, **options).module
    assert generate(fast, ids).equal(generate(plain, ids)), family
    if family == "gemma2":  # in transformers 4, a cache that `generate` has not made is only as long as the prompt
        results = [made(ids.to(made.device))[0] for made in (fast, plain)]
    else:
        results = [logits(made, ids, mask=mask)[mask.bool()] for made in (fast, plain)]
    return {"route": route_of(fast), "error": error(*results), "share": share_of(fast, plain)}


def state_dict_file(plain):
    torch.save(plain.state_dict(), file := folder / f"weights-{rank}.bin")
    return {"type": "ds_model", "checkpoints": [str(file)], "version": 1.0}


def shards_of(ranks):
    def write(plain):
        path = folder / f"{plain.config.model_type}-on-{ranks}"
        engine_of(plain, tensor_parallel={"tp_size": ranks}, save_mp_checkpoint_path=str(path))
        dist.barrier()
        return str(path / "ds_inference_config.json")

    return write


def a_split_model_is_not_trained_or_saved():
    fast = engine_of(model("llama", **GROUPED), tensor_parallel={"tp_size": 2}).module
    with pytest.raises(CompatError, match="before init_inference"):
        fast.save_pretrained(folder)
    with torch.enable_grad(), pytest.raises(CompatError, match="no gradients"):
        fast(torch.tensor([[3, 4]]).cuda())[0].sum().backward()


def another_kind_of_model(kind, sizes, **inputs):
    torch.manual_seed(0)
    plain = transformers.AutoModel.from_config(CONFIG_MAPPING[kind](**sizes)).eval()
    summed = "SelfAttention.o", "EncDecAttention.o", "DenseReluDense.wo"
    policy = {type(plain.decoder.block[0]): summed} if kind == "t5" else None
    fast = engine_of(plain, tensor_parallel={"tp_size": 2}, injection_policy=policy, replace_with_kernel_inject=False)
    got = fast(**{name: value.cuda() for name, value in inputs.items()})[0]
    return {"route": route_of(fast), "error": error(got, plain(**inputs)[0]), "share": share_of(fast, plain)}


folder, rank = Path(sys.argv[1]), int(sys.argv[2])
host_group.join(folder, rank)
with torch.no_grad():
    if "engine" in sys.argv:
        errors = {}
        for name in sorted({"llama", "opt", "mixtral", "qwen2_moe", "falcon"} & set(AVAILABLE)):
            torch.manual_seed(0)
            plain = plain_model(name, **({"moe_intermediate_size": 64} if name == "qwen2_moe" else {}))
            if not rank:
                copy.deepcopy(plain).half().save_pretrained(folder / name)
            dist.barrier()
            errors[name] = worst_error(built(folder / name, gpus=2), plain)
        sys.exit(print(json.dumps(errors)))
    report = {name: compare(*row) for name, row in MODELS.items()}
    report["checkpoint"] = compare(*MODELS["llama"], state_dict_file)
    report["checkpoint, no kernels"] = compare("gemma", GROUPED, state_dict_file, replace_with_kernel_inject=False)
    for name in [name for name in ("gpt2", "llama", "bloom") if report[name]["route"] == "layers" or name == "llama"]:
        report[f"{name}, from shards"] = compare(*MODELS[name], shards_of(2))
        report[f"{name}, from one shard"] = compare(*MODELS[name], shards_of(1))
        report[f"{name}, joined from shards"] = compare(*MODELS[name], shards_of(2), {"tp_size": 1})
    mpu = types.SimpleNamespace(get_model_parallel_group=lambda: dist.group.WORLD)
    report["mpu"] = compare(*MODELS["opt"], parallel={"mpu": mpu})
    a_split_model_is_not_trained_or_saved()
    torch.manual_seed(0)
    tower = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
    towers = {"text_config": tower, "vision_config": {**tower, "image_size": 8, "patch_size": 4}}
    report["clip"] = another_kind_of_model("clip", towers, input_ids=tokens(2, 5), pixel_values=torch.randn(2, 3, 8, 8))
    sizes = {"vocab_size": 96, "d_model": 128, "d_ff": 128, "d_kv": 32, "num_layers": 3, "num_heads": 4}
    report["t5, by a policy"] = another_kind_of_model(
        "t5", sizes, input_ids=tokens(2, 5), decoder_input_ids=tokens(2, 3)
    )
    if rank:
        proof.ALLOWED_IN_FP32 = splitting.ALLOWED_IN_FP32 = -1
    report["fails on one rank"] = compare(*MODELS["llama"])
print(json.dumps(report))
