"""Each family on the fused route gives the plain model's results."""

import contextlib
import copy

import pytest
import torch
import transformers
from tiny_models import (
    FAMILIES,
    TOLERANCE,
    assert_close,
    call,
    decode,
    engine_of,
    fused_steps,
    generate,
    logits,
    model,
    pair,
    since,
    tokens,
)

from ds_rocm_compat.models.fused import decoder, scores

each_family = pytest.mark.parametrize("family", FAMILIES)


def compare(plain, fast, batch=1, dtype=torch.float32, length=9, **settings):
    ids, mask = tokens(batch, length), settings.get("mask")
    for made in (plain, fast):  # proves the kernels for the prompt
        call(made, ids[:, :5], attention_mask=None if mask is None else mask[:, :5])
    window = getattr(plain.config, "sliding_window", None) or 6
    with fused_steps(at_least=length - 6, prompts=int(window > 5)):
        got = logits(fast, ids, **settings)
    assert_close(got, logits(plain, ids, **settings), dtype)


@each_family
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_each_dtype(family, dtype):
    plain, fast = pair(family, dtype)
    compare(plain, fast, 1, dtype)
    compare(plain, fast, 3, dtype)


def scaling(kind, **settings):
    if since("5"):
        return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **settings}}
    return {"rope_scaling": {"rope_type" if since("4.43") else "type": kind, "factor": 4.0, **settings}}


BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
FACTORS = {"short_factor": [1.5] * 8, "long_factor": [5.0] * 8}
SHORT = {"max_position_embeddings": 7}
SETTINGS = [
    ("4.31", "gpt2", {"n_inner": 37, "hidden_size": 60, "activation_function": "relu"}),
    ("4.31", "gpt2", {"activation_function": "gelu", "layer_norm_epsilon": 0.1, "reorder_and_upcast_attn": True}),
    ("4.31", "gpt2", {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}),
    ("4.41", "gpt2", {"scale_attn_by_inverse_layer_idx": True, "attn_implementation": "eager"}),
    ("4.31", "llama", {"hidden_size": 200, "num_attention_heads": 2, "hidden_act": "gelu", "rms_norm_eps": 0.1}),
    ("4.31", "llama", {"num_key_value_heads": 1, **scaling("linear")}),
    ("4.31", "llama", {**SHORT, **scaling("dynamic")}),
    ("4.41", "llama", {"attention_bias": True, "mlp_bias": True, "attn_implementation": "eager"}),
    ("4.45", "llama", {"head_dim": 24, "tie_word_embeddings": True}),
    ("4.43", "llama", scaling("llama3", **BANDS)),
    ("4.43", "llama", scaling("yarn")),
    ("4.43", "llama", {**SHORT, **scaling("longrope", **FACTORS)}),
    ("4.34", "mistral", {"sliding_window": 3}),
    ("4.36", "mistral", {"sliding_window": 7, "attn_implementation": "eager"}),
    ("4.37", "qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    (
        "4.51",
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1, "attention_bias": True},
    ),
    ("4.49", "phi3", {"partial_rotary_factor": 0.75, "sliding_window": 7}),
    ("4.56", "gemma2", {"sliding_window": 7, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"}),
    ("4.56", "gemma3_text", {"sliding_window": 7, "num_key_value_heads": 1, "attn_logit_softcapping": 0.5}),
]


@pytest.mark.parametrize(("family", "settings"), [row[1:] for row in SETTINGS if since(row[0])], ids=str)
def test_settings(family, settings):
    plain, fast = pair(family, **settings)
    mask = torch.ones(2, 11, dtype=torch.long)
    mask[1, 7] = 0
    compare(plain, fast, 2, length=11)
    compare(plain, fast, 2, length=11, mask=mask)  # dynamic rope remembers the first text


@each_family
@pytest.mark.parametrize("kind", [torch.long, torch.bool, torch.float32, torch.int32], ids=str)
def test_padding_anywhere_and_positions(family, kind):
    plain, fast = pair(family)
    ids, mask = tokens(4, 10), torch.ones(4, 10, dtype=kind)
    mask[1, :3] = mask[2, 3:7] = mask[3, 8:] = 0
    settings = {"mask": mask, "positions": torch.randint(0, 5, (4, 10))}
    with fused_steps(exactly=4):
        got = logits(fast, ids, **settings)
    assert_close(got[mask.bool()], logits(plain, ids, **settings)[mask.bool()])


@each_family
def test_generate_with_padding_and_with_beams(family):
    plain = model(family)
    engine, ids, mask = engine_of(plain, max_out_tokens=4), tokens(2, 6), torch.ones(2, 6, dtype=torch.long)
    mask[0, :2] = 0
    for settings in ({"mask": mask}, {"num_beams": 3}):
        with fused_steps(at_least=3):
            assert generate(engine, ids, **settings).equal(generate(plain, ids, **settings))
    long_prompt = engine.generate(input_ids=ids.cuda(), max_new_tokens=5, min_new_tokens=5, do_sample=False)
    assert long_prompt.cpu().equal(generate(plain, ids))


@each_family
def test_hidden_states_and_the_cache(family):
    plain, fast = pair(family)
    ids = tokens(2, 8)
    with fused_steps(exactly=2):
        got = decode(fast, ids, output_hidden_states=True)[-1]
    wanted = decode(plain, ids, output_hidden_states=True)[-1]
    assert (type(got), got.keys(), type(got[1])) == (type(wanted), wanted.keys(), type(wanted[1]))
    assert_close(torch.stack(got.hidden_states), torch.stack(wanted.hidden_states))
    for ours, theirs in zip(got[1], wanted[1]):
        assert_close(torch.stack(ours[:2]), torch.stack(theirs[:2]))
    counters = [
        {name: value for name, value in getattr(out[1], "__dict__", {}).items() if "seen" in name}
        for out in (got, wanted)
    ]
    assert counters[0] == counters[1]
    with fused_steps(exactly=3):  # whatever the recording has left behind
        assert len(decode(fast.base_model, ids, return_dict=False)[-1]) == 2


@each_family
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_batch_that_takes_torchs_products(family, dtype, monkeypatch):
    monkeypatch.setattr(decoder, "MOST_READS", 0)
    plain, fast = pair(family, dtype)
    assert fast.base_model.forward._snapshot.decoder.largest_gemv_batch == 4
    compare(plain, fast, 5, dtype)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize(
    ("weights", "autocast"),
    [(torch.float16, torch.float16), (torch.float16, torch.bfloat16), (torch.float32, torch.float16)],
    ids=str,
)
def test_autocast_with_fp32_embeddings(family, weights, autocast, batch, monkeypatch):
    """As Tortoise and IndexTTS call it."""
    monkeypatch.setattr(decoder, "MOST_READS", 0)
    plain, fast = pair(family, weights)
    embeddings, results = torch.randn(batch, 9, 64), []
    for made, context in ((plain, contextlib.nullcontext()), (fast, torch.autocast("cuda", autocast))):
        cache, states = None, []
        with context, fused_steps(exactly=3 * (made is fast)):
            for part in embeddings.split([5, 1, 1, 1, 1], 1):
                state, cache = call(made.base_model, None, cache, inputs_embeds=part)[:2]
                states.append(state)
        assert {state.dtype for state in states} == {torch.float32}
        results.append(torch.cat(states, 1))
    assert_close(*results[::-1], autocast)


def test_gpt2_with_token_types_and_a_function_for_its_positions():
    plain, fast = pair("gpt2")
    for made in (plain, fast):
        del made.transformer.wpe
        made.transformer.wpe = lambda positions: positions[..., None] * torch.linspace(0, 0.1, 64).to(positions.device)
    ids, results = tokens(2, 4), []
    for made in (plain, fast):
        cache = call(made, ids)[1]
        with fused_steps(exactly=2 * (made is fast)):
            for token in ids[:, :3].split(1, 1):
                last, cache = call(made, token, cache, token_type_ids=token // 2)[:2]
        results.append(last)
    assert_close(*results[::-1])


def test_a_text_that_outgrows_its_buffers_and_is_split_over_blocks():
    plain, fast = pair("llama")
    ids = tokens(1, 2590)
    with fused_steps(exactly=88):  # the first token, and the first that is split, are the self-check's
        got = logits(fast, ids, prompt=2500)
    assert_close(got, logits(plain, ids, prompt=2500))


class Reversed(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.flip(-1)


@pytest.mark.parametrize(
    ("settings", "kernel_calls"),
    [
        ({"top_k": 20, "top_p": 0.85, "temperature": 0.75, "repetition_penalty": 10.0}, 2),
        ({"top_k": 20, "top_p": 0.5, "num_beams": 3, "repetition_penalty": 2.0}, 2),
        ({"top_k": 0, "top_p": 0.8, "temperature": 2.0}, 1),
        ({"top_k": 7, "repetition_penalty": 1.5, "temperature": 0.5, "logits_processor": [Reversed()]}, 3),
    ],
    ids=["xtts", "beams", "top-p-alone", "own-processor"],
)
def test_sampling_draws_the_plain_models_tokens(settings, kernel_calls, monkeypatch):
    calls, run = [], scores._run
    monkeypatch.setattr(scores, "_run", lambda *arguments: (calls.append(1), run(*arguments))[1])
    plain, fast = pair("gpt2")
    ids, outputs = tokens(2, 5).cuda(), []
    for made in (plain.cuda(), copy.deepcopy(fast)):
        torch.manual_seed(1)
        common = {"do_sample": True, "max_new_tokens": 6, "eos_token_id": 999, "return_dict_in_generate": True}
        outputs.append(
            made.generate(ids, attention_mask=torch.ones_like(ids), output_scores=True, **common, **settings)
        )
    assert len(calls) >= 6 * kernel_calls
    assert outputs[0].sequences.equal(outputs[1].sequences)
    assert torch.allclose(*(torch.stack(output.scores) for output in outputs), atol=1e-3)


def test_sampling_kernels_that_go_wrong_are_not_used(monkeypatch, capfd):
    monkeypatch.setattr(scores, "penalise", lambda module, given, *settings: given + 1)
    plain, fast = pair("gpt2")
    ids = tokens(1, 5)
    settings = {"repetition_penalty": 9.0, "num_beams": 2}
    assert generate(fast, ids, 9, **settings).equal(generate(plain, ids, 9, **settings))
    assert capfd.readouterr().err.count("differ from transformers'") == 1
