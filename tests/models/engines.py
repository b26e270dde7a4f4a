"""Small models in the inference-v2 engine, for the checks that run inside a stack."""

import contextlib
import copy
import functools
import json
import logging

import torch
import transformers
from deepspeed.inference.v2 import RaggedInferenceEngineConfig, build_hf_engine, model_implementations
from safetensors.torch import save_file
from tiny_models import TOLERANCE, model, tokens

GROUPED = {"intermediate_size": 160, "num_key_value_heads": 2, "rms_norm_eps": 0.01}
EXPERTS = {**GROUPED, "num_experts_per_tok": 3}
# By a name of ours: DeepSpeed's policy, transformers' model type, and settings.
FAMILIES = {
    "llama": ("Llama2", "llama", GROUPED),
    "mistral": ("Mistral", "mistral", {**GROUPED, "sliding_window": None}),
    "mixtral": ("Mixtral", "mixtral", {**EXPERTS, "num_local_experts": 5}),
    "qwen2": ("Qwen2", "qwen2", {**GROUPED, "tie_word_embeddings": True}),
    "qwen2_moe": (
        "Qwen2Moe",
        "qwen2_moe",
        {**EXPERTS, "num_experts": 6, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    ),
    "phi": ("Phi", "phi", {"intermediate_size": 128, "layer_norm_eps": 0.01}),
    "phi3": ("Phi3", "phi3", GROUPED),
    "falcon": ("Falcon", "falcon", {"rope_theta": 500.0}),
    "falcon 40b": ("Falcon", "falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "opt": ("OPT", "opt", {"ffn_dim": 128, "word_embed_proj_dim": 64}),
    "exaone4": ("Exaone4", "exaone4", {**GROUPED, "sliding_window": 12, "sliding_window_pattern": 2}),
}
AVAILABLE = [
    name
    for name, (policy, kind, _) in FAMILIES.items()
    if hasattr(model_implementations, f"{policy}Policy") and kind in transformers.CONFIG_MAPPING
]


def plain_model(name, **settings):
    return model(FAMILIES[name][1], **{**FAMILIES[name][2], **settings})


def built(folder, blocks=24, gpus=1, fp6=False, **limits):
    memory = {"memory_config": {"mode": "allocate", "size": blocks}} if blocks else {}
    limits = {"max_ragged_batch_size": 256, "max_ragged_sequence_count": 4, "max_tracked_sequences": 6, **limits}
    config = RaggedInferenceEngineConfig(
        state_manager={**limits, **memory},
        tensor_parallel={"tp_size": gpus},
        quantization={"quantization_mode": "wf6af16" if fp6 else None},
    )
    return build_hf_engine(str(folder), config, logging.ERROR)


def engine_of(plain, folder, dtype=torch.float16, shard_size="1GB", **options):
    copy.deepcopy(plain).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return built(folder, **options)


def write_checkpoint(folder, config, weights):
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: weight.half().contiguous() for name, weight in weights.items()}, folder / "model.safetensors")


# Each step gives each of its texts this many more tokens. One that gets 0 leaves, and its uid can start anew.
STEPS = [{0: 70}, {0: 1, 1: 5}, {1: 1, 0: 40, 2: 1}, {0: 0, 1: 1, 2: 1}, {0: 3, 1: 60}, {0: 1, 1: 1, 2: 1}]


@contextlib.contextmanager
def recorded_choices(engine):
    """Which experts each token of a batch got, for each layer."""
    experts, choices = getattr(engine.model(), "moe", None), []
    if experts is None:
        yield choices
        return
    choose = experts._top_1_gate
    experts._top_1_gate = lambda *arguments: choices.append(choose(*arguments)[2].cpu().long())
    yield choices
    experts._top_1_gate = choose


def last_logits(plain, ids, choices, allowed_gap):
    """Rounding may tip a near tie between experts. There the plain model is nudged to choose as the engine did."""

    def nudge(chosen, gate, arguments):
        logits = arguments[0] @ gate.weight.T
        is_chosen = torch.zeros_like(logits).scatter(1, chosen, 1).bool()
        gaps = (
            logits.masked_fill(is_chosen, -torch.inf).amax(1) - logits.masked_fill(~is_chosen, torch.inf).amin(1)
        ).relu()
        assert gaps.max() < allowed_gap
        return arguments[0] + 1.1 * gaps[:, None] * is_chosen @ gate.weight.pinverse().T

    gates = [module for name, module in plain.named_modules() if name.endswith(".gate")]
    with contextlib.ExitStack() as hooks:
        for gate, chosen in zip(gates, choices):
            hooks.enter_context(gate.register_forward_pre_hook(functools.partial(nudge, chosen)))
        return plain(ids[None]).logits[0, -1]


def worst_error(engine, plain, steps=STEPS):
    """Of the logits, as a share of the largest."""
    texts, routes, errors = {}, {}, []
    for step in steps:
        for uid in (uid for uid, count in step.items() if not count):
            engine.flush(uid)
            del texts[uid], routes[uid]
        new = {uid: tokens(count) for uid, count in step.items() if count}
        with recorded_choices(engine) as choices:
            results = engine.put(list(new), list(new.values()))
        by_text = [layer.split([len(ids) for ids in new.values()]) for layer in choices]
        for (uid, ids), logits, *route in zip(new.items(), results, *by_text):
            texts[uid], routes[uid] = [*texts.get(uid, ()), ids], [*routes.get(uid, ()), route]
            wanted = last_logits(
                plain, torch.cat(texts[uid]), map(torch.cat, zip(*routes[uid])), TOLERANCE[logits.dtype]
            )
            errors.append((logits.float().cpu() - wanted).abs().max() / wanted.abs().max())
    return float(torch.stack(errors).max())
