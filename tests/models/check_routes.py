"""Whatever the model and the call, the result is the plain model's, and it comes by the route that it should."""

import inspect
import os
import random

import pytest
import torch
import transformers
from tiny_models import FAMILIES, assert_close, call, engine_of, generate, model, route_of, since, tokens

ENCODERS = ("bert", "roberta", "distilbert")
ROPE_SCALING = {"rope_scaling": {"type": "linear", "factor": 2.0}}
# By family: settings with which it still gets DeepSpeed's layers, and settings with which it must not.
SETTINGS = {
    "gpt2": (
        [{"activation_function": "relu"}, {"layer_norm_epsilon": 0.01}],
        [{"n_inner": 128}, {"activation_function": "silu"}],
    ),
    "llama": (
        [{"rope_theta": 50.0}, {"intermediate_size": 136}],
        [{"num_key_value_heads": 2}, {"attention_bias": True}, {"hidden_act": "gelu"}, ROPE_SCALING],
    ),
    "opt": (
        [{"activation_function": "gelu"}],
        [{"do_layer_norm_before": False, "word_embed_proj_dim": 32}, {"enable_bias": False}],
    ),
    "gptj": ([{"rotary_dim": 16}], [{"activation_function": "gelu"}]),
    "gpt_neo": ([{"window_size": 4}], [{"intermediate_size": 100}]),
    "gpt_neox": ([{"rotary_pct": 1.0, "rotary_emb_base": 100}], [{"use_parallel_residual": False}, ROPE_SCALING]),
    "bloom": ([{"layer_norm_epsilon": 0.01}], [{"apply_residual_connection_post_layernorm": True}]),
    "bert": ([{"hidden_act": "relu"}], [{"intermediate_size": 128}, {"is_decoder": True}]),
    "roberta": ([], [{"hidden_act": "silu"}]),
    "distilbert": ([{"activation": "relu"}], [{"hidden_dim": 100}]),
}
if since("4.45"):
    SETTINGS["llama"][1].extend([{"head_dim": 32}, {"mlp_bias": True}])
if not since("5"):
    SETTINGS["bert"][1].append({"position_embedding_type": "relative_key"})
STANDARD = {
    "llama": {"num_key_value_heads": 4},
    "gptj": {"rotary_dim": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "opt": {"ffn_dim": 256},
    "distilbert": {"hidden_dim": 256},
    **dict.fromkeys(("gpt_neox", "bert", "roberta"), {"intermediate_size": 256}),
}
# The families that DeepSpeed's own code cannot read in this pair of releases.
UNREADABLE = os.environ["UNREADABLE"].split()


def assert_like_the_plain_model(family, settings, route, draw):
    auto = transformers.AutoModel if family in ENCODERS else transformers.AutoModelForCausalLM
    plain = model(family, auto, **{**STANDARD.get(family, {}), **settings})
    engine = engine_of(plain)
    fast, before = engine.module, torch.rig_gpu.launch_count()
    assert route_of(fast) == route
    ids, mask = tokens(draw.randint(1, 3), 12), torch.ones(3, 12, dtype=torch.long)
    for row in mask:
        start = draw.choice((0, draw.randint(1, 9)))
        row[start : start + draw.randint(0, 4)] = 0
    mask = mask[: len(ids)]
    if family in ENCODERS:
        kind = draw.choice((torch.long, torch.float32))
        results = [
            made(ids.to(made.device), attention_mask=mask.to(made.device, kind))[0].cpu() for made in (fast, plain)
        ]
    else:
        has_positions = "position_ids" in inspect.signature(plain.forward).parameters
        positions = draw.choice(((mask.cumsum(1) - 1).clamp(min=0), torch.arange(12).expand_as(ids) % 5))
        ends = [*sorted(draw.sample(range(1, 9), 2)), 9, 10, 11, 12]
        results = [take_turns(made, ids, mask, positions if has_positions else None, ends) for made in (fast, plain)]
        beams = draw.choice((1, 3))
        assert generate(engine, ids[:, :3], 3, num_beams=beams).equal(generate(plain, ids[:, :3], 3, num_beams=beams))
    assert_close(*(result[mask.bool()] for result in results))
    assert (torch.rig_gpu.launch_count() > before) == (route != "untouched")


def take_turns(made, ids, mask, positions, ends):
    """With another text between the parts."""
    outputs, cache = [], None
    for start, end in zip([0, *ends], ends):
        extra = {} if positions is None else {"position_ids": positions[:, start:end]}
        output, cache = call(made, ids[:, start:end], cache, attention_mask=mask[:, :end], **extra)[:2]
        outputs.append(output.cpu())
        call(made, ids[:1, :1])
    return torch.cat(outputs, 1)


def route_without_fusing(family, is_served):
    return "layers" if is_served and family not in UNREADABLE else "untouched"


@pytest.mark.parametrize(
    ("family", "settings", "is_served"),
    [
        (family, settings, is_served)
        for family, (served, others) in SETTINGS.items()
        for is_served, group in ((True, [{}, *served]), (False, others))
        for settings in group
    ],
    ids=str,
)
def test_each_setting(family, settings, is_served, monkeypatch, capfd):
    monkeypatch.setenv("DS_ROCM_COMPAT_FUSED", "0")
    route = route_without_fusing(family, is_served)
    assert_like_the_plain_model(family, settings, route, random.Random(1))
    assert capfd.readouterr().err.count("is left as it is, because") == (route == "untouched")


@pytest.mark.parametrize("seed", range(int(os.environ.get("DRAWS", 30))))
def test_drawn_families_settings_masks_and_orders(seed, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    family, fuses = draw.choice([*SETTINGS, *FAMILIES]), draw.random() < 0.6
    monkeypatch.setenv("DS_ROCM_COMPAT_FUSED", str(int(fuses)))
    served, others = ([each for each in group if draw.random() < 0.4] for group in SETTINGS.get(family, ([], [])))
    others = others[: draw.randint(0, 2)]
    settings = {name: value for each in served + others for name, value in each.items()}
    settings |= {"attn_implementation": "eager"} if since("4.36") and draw.random() < 0.3 else {}
    route = "fused" if fuses and family in FAMILIES else route_without_fusing(family, family in SETTINGS and not others)
    assert_like_the_plain_model(family, settings, route, draw)
