"""Several tokens at once on the fused route."""

import contextlib

import pytest
import torch
import transformers
from tiny_models import FAMILIES, assert_close, call, fused_steps, logits, pair, since, tokens

from ds_rocm_compat.models.fused import decoder, prefill

each_family = pytest.mark.parametrize("family", FAMILIES)
# In 4.42, GPT-2's default attention is itself wrong for several tokens after a cache, so the proof fails there.
SOUND = {"attn_implementation": "eager"} if since("4.42") and not since("4.43") else {}
# So is Llama's in 4.36 and 4.37, if the text is padded: the plain model differs from itself on the whole text.
SOUND_WITH_PADDING = {"attn_implementation": "eager"} if since("4.36") and not since("4.38") else SOUND
FIRST_DYNAMIC_CACHE = dict.fromkeys(FAMILIES, "4.43") | {"gpt2": "4.52"}


def description(cache):
    """All but its tensors."""
    holders = [cache, *getattr(cache, "layers", ())]
    states = [getattr(holder, "__dict__", {}).items() for holder in holders]
    return list(map(type, holders)), [[item for item in state if type(item[1]) in (bool, int)] for state in states]


@pytest.mark.parametrize(
    ("family", "brings_cache"),
    [(family, brings) for family in FAMILIES for brings in {False, since(FIRST_DYNAMIC_CACHE[family])}],
)
def test_a_text_in_parts_leaves_the_models_own_states_and_cache(family, brings_cache, monkeypatch):
    monkeypatch.setattr(decoder, "MOST_STEP_TOKENS", 3)  # so that there are short steps, and a prompt after them
    windows = {"mistral": {"sliding_window": 16}, "qwen3": {"use_sliding_window": True, "sliding_window": 16}}
    plain, fast = pair(family, **windows.get(family, {}), **SOUND, max_window_layers=1)
    ids = tokens(2, 19)

    def read(made):
        outputs, cache = [], transformers.DynamicCache() if brings_cache else None
        for part in ids.split([4, 3, 1, 2, 1, 4, 1, 1, 2], 1):
            output = call(made, part, cache, output_hidden_states=True)
            cache = output[1]
            held = torch.cat([torch.cat(layer[:2]).flatten() for layer in cache])
            outputs.append((output[0], torch.stack(output.hidden_states), held, output.keys(), description(cache)))
        return outputs

    read(fast)
    with fused_steps(prompts=4 if family in windows else 5):
        got = read(fast)
    for ours, theirs in zip(got, read(plain)):
        assert ours[3:] == theirs[3:]
        for tensors in zip(ours[:3], theirs[:3]):
            assert_close(*tensors)


@each_family
@pytest.mark.parametrize("kind", [torch.long, torch.float32], ids=str)
def test_padding_anywhere_and_positions(family, kind):
    plain, fast = pair(family)
    ids, mask = tokens(4, 9), torch.ones(4, 9, dtype=kind)
    mask[1, :3] = mask[2, 2:4] = mask[3, 5:8] = 0
    settings = {"prompt": 7, "mask": mask, "positions": torch.randint(0, 5, (4, 9))}
    logits(fast, ids, **settings)
    with fused_steps(exactly=2, prompts=1):
        got = logits(fast, ids, **settings)
    sees_a_key = mask.cumsum(1) > 0
    assert got.isfinite().all()
    assert_close(got[sees_a_key], logits(plain, ids, **settings)[sees_a_key])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("weights", [torch.float16, torch.float32], ids=str)
def test_autocast_with_fp32_embeddings(family, weights):
    plain, fast = pair(family, weights, **SOUND)
    embeddings, results = torch.randn(2, 9, 64), []
    for made in (fast, fast, plain):
        cache, states = None, []
        context = torch.autocast("cuda", torch.float16) if made is fast else contextlib.nullcontext()
        with context, fused_steps(prompts=2 * (len(results) == 1)):
            for part in embeddings.split([5, 1, 3], 1):
                state, cache = call(made.base_model, None, cache, inputs_embeds=part)[:2]
                states.append(state)
        assert {state.dtype for state in states} == {torch.float32}
        results.append(torch.cat(states, 1))
    assert_close(*results[1:], torch.float16)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("padding", [0, 4])
def test_queries_a_few_at_a_time(family, padding, monkeypatch):
    monkeypatch.setattr(prefill, "QUERIES_AT_ONCE", 3)
    monkeypatch.setattr(decoder, "MOST_STEP_TOKENS", 1)
    plain, fast = pair(family, **(SOUND_WITH_PADDING if padding else SOUND))
    ids, mask = tokens(2, 15), torch.ones(2, 15, dtype=torch.long, device="cuda")
    mask[1, :padding] = 0

    def read(made):
        first = call(made, ids[:, :8], attention_mask=mask[:, :8])
        return torch.cat([first[0], call(made, ids[:, 8:], first[1], attention_mask=mask)[0]], 1)[mask.bool()]

    read(fast)
    with fused_steps(prompts=2):
        assert_close(read(fast), read(plain))


@each_family
@pytest.mark.parametrize("batch", [1, 3])
def test_short_steps_with_padding_call_no_python(family, batch, monkeypatch):
    monkeypatch.setattr(decoder, "MOST_READS", 0)  # the larger batch then takes torch's matmuls
    plain, fast = pair(family, **SOUND_WITH_PADDING)
    ids, mask = tokens(batch, 11), torch.ones(batch, 11, dtype=torch.long)
    mask[-1, :2] = mask[0, 5] = 0

    def read(made):
        cache, results = call(made, ids[:, :4], attention_mask=mask[:, :4])[1], []
        with monkeypatch.context() as patch:
            patch.delattr(prefill.PrefillAttention, "__call__")
            for start, end in ((4, 7), (7, 11)):
                result, cache = call(made, ids[:, start:end], cache, attention_mask=mask[:, :end])[:2]
                results.append(result)
        return torch.cat(results, 1)

    read(fast)
    with fused_steps(prompts=3):
        assert_close(read(fast), read(plain))


def test_token_types():
    plain, fast = pair("gpt2")
    ids = tokens(2, 6)
    with fused_steps(prompts=1):
        results = [call(made, ids, token_type_ids=ids // 2)[0] for made in (fast, fast, plain)]
    assert_close(*results[1:])


def look_both_ways(made):
    for block in made.model.layers:
        block.self_attn.is_causal = False


@pytest.mark.parametrize(
    ("change", "length", "arguments"),
    [
        (look_both_ways, 6, {}),
        (None, 6, {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]])}),
        (None, 6, {"use_cache": False}),
        (None, 11, {}),
    ],
    ids=["not-causal", "packed", "no-cache", "long"],
)
def test_prompts_that_the_model_runs_itself(change, length, arguments, monkeypatch, capfd):
    monkeypatch.setattr(decoder, "MOST_PROMPT_ELEMENTS", 10 * 136)
    plain, fast = pair("llama")
    with fused_steps(prompts=1):
        call(fast, tokens(1, 10)), call(fast, tokens(1, 10))
    for made in (plain, fast) if change else ():
        change(made)
    ids = tokens(1, length)
    with fused_steps(prompts=0):
        assert_close(*(call(made, ids, **arguments)[0] for made in (fast, plain)))
    assert "own code" not in capfd.readouterr().err
