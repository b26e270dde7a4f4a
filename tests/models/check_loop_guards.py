"""What our loop under `generate` leaves to the model's own code, or to transformers' loop."""

import functools

import pytest
import torch
import transformers
from loops import Streamer, assert_same, checked_pair, compare, counting, run
from tiny_models import FAMILIES, engine_of, fused_steps, model, since, tokens

from ds_rocm_compat.models.fused import decoder, kv_buffers, sampler, stretch


def flipped_logits(forward):
    @functools.wraps(forward)
    def flipped(*given, **named):
        output = forward(*given, **named)
        output.logits = output.logits.flip(-1)
        return output

    return flipped


def with_other_tokens(prepare):
    @functools.wraps(prepare)
    def halved(*given, **named):
        inputs = prepare(*given, **named)
        return {**inputs, "input_ids": inputs["input_ids"] // 2}

    return halved


def wrap(owner, name, wrapper, patch):
    patch.setattr(owner, name, wrapper(getattr(owner, name)))


def negate_result(module, arguments, output):
    output.last_hidden_state = -output.last_hidden_state


PREPARE = "prepare_inputs_for_generation"
CHANGES = {
    "a hook on the head": lambda made, _: made.lm_head.register_forward_hook(lambda *given: -given[2]),
    "a hook on the embedding": lambda made, _: made.model.embed_tokens.register_forward_hook(lambda *given: -given[2]),
    "a hook on the final norm": lambda made, _: made.model.norm.register_forward_hook(lambda *given: -given[2]),
    "a hook on the body": lambda made, _: made.model.register_forward_hook(negate_result),
    "a hook on the model": lambda made, _: made.register_forward_hook(
        lambda *given: given[2].logits.neg_() is None or None
    ),
    "another head": lambda made, _: setattr(made, "lm_head", torch.nn.Sequential(made.lm_head, torch.nn.Tanhshrink())),
    "its forward": lambda made, patch: wrap(made, "forward", flipped_logits, patch),
    "its class's forward": lambda made, patch: wrap(type(made), "forward", flipped_logits, patch),
    "its inputs": lambda made, patch: wrap(made, PREPARE, with_other_tokens, patch),
    "every model's inputs": lambda made, patch: wrap(transformers.GenerationMixin, PREPARE, with_other_tokens, patch),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_counts_at_the_next_token(change, monkeypatch):
    ids, outcomes = tokens(1, 5), []
    for made in checked_pair("llama"):
        with monkeypatch.context() as patch, counting() as counts:
            outcomes.append(
                [run(made, ids, streamer=Streamer(3, functools.partial(change, made, patch))), run(made, ids)]
            )
    assert counts == {"loops": 2, "native": 2}
    for wanted, got in zip(*outcomes):
        assert_same(got, wanted)


if "gemma2" in FAMILIES:

    @pytest.mark.parametrize("family", ["gemma2", "gemma3_text"])
    def test_a_new_scale_or_cap_counts_at_the_next_token(family):
        def change(made):
            made.config.final_logit_softcapping = 0.3
            getattr(made.model.embed_tokens, "embed_scale", torch.ones(())).mul_(-2)

        ids, outcomes = tokens(1, 5), []
        for made in checked_pair(family, final_logit_softcapping=3.0):
            with counting() as counts:
                outcomes.append(run(made, ids, streamer=Streamer(3, functools.partial(change, made)), do_sample=True))
        assert counts["native"] >= 4
        assert_same(*outcomes[::-1])


def test_a_head_that_the_kernels_cannot_read_costs_no_copies_of_the_cache(monkeypatch):
    plain, fast = checked_pair("llama")
    fast.lm_head.weight.data = fast.lm_head.weight.t().contiguous().t()
    moves, move = [], kv_buffers._move_to_new_buffers
    monkeypatch.setattr(
        kv_buffers, "_move_to_new_buffers", lambda *given, **named: (moves.append(1), move(*given, **named))[1]
    )
    monkeypatch.setattr(kv_buffers, "SPARE_SHARE", 9)
    assert compare(plain, fast, tokens(1, 5)) == {"loops": 1} and len(moves) == 2


def test_a_wrapper_with_its_own_forward_takes_the_loop():
    class Wrapper(transformers.GPT2LMHeadModel):
        forward = flipped_logits(transformers.GPT2LMHeadModel.forward)

    plain = Wrapper(model("gpt2").config).eval()
    fast = engine_of(plain).module
    with fused_steps(exactly=6):
        assert compare(plain.cuda(), fast, tokens(2, 5), do_sample=True, top_p=0.9) == {"loops": 1}


class Never(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **others):
        return input_ids[:, 0] < 0


OTHER_CALLS = {
    "a processor": {"no_repeat_ngram_size": 2},
    "a warper": {"do_sample": True, "typical_p": 0.5},
    "a warper in greedy search": {"logits_processor": [transformers.TopKLogitsWarper(3)]},
    "another order": {"do_sample": True, "temperature": 2.0, "logits_processor": [transformers.TopPLogitsWarper(0.5)]},
    "a criterion": {"stopping_criteria": [Never()]},
    "scores": {"output_scores": True},
    "beams": {"streamer": False, "num_beams": 2},
}


@pytest.mark.parametrize("settings", OTHER_CALLS.values(), ids=OTHER_CALLS)
def test_other_calls_keep_transformers_loop(settings):
    plain, fast = checked_pair("llama")
    with fused_steps(at_least=6):
        assert not compare(plain, fast, tokens(1, 5), **settings)


def test_beams_that_only_the_models_configuration_asks_for():
    plain, fast = checked_pair("llama")
    plain.generation_config.num_beams = fast.generation_config.num_beams = 2
    assert not compare(plain, fast, tokens(1, 5), streamer=False)


if since("4.57"):

    @pytest.mark.parametrize("keeps_tensors", [False, True])
    def test_beams_are_reordered_in_place_unless_that_would_show(keeps_tensors, monkeypatch):
        plain, fast = checked_pair("mistral", sliding_window=8)
        moves, move, kept = [], kv_buffers._move_to_new_buffers, []
        monkeypatch.setattr(
            kv_buffers, "_move_to_new_buffers", lambda *given, **named: (moves.append(1), move(*given, **named))[1]
        )
        monkeypatch.setattr(kv_buffers, "SPARE_SHARE", 9)

        def keep(module, arguments, output):
            kept.append((keys := output[1].layers[0].keys, keys.clone()))

        if keeps_tensors:
            fast.register_forward_hook(keep)
        compare(plain, fast, tokens(2, 5), streamer=False, num_beams=3, max_new_tokens=14)
        assert all(keys.equal(before) for keys, before in kept)
        assert len(moves) >= 14 if keeps_tensors else len(moves) <= 4


def test_synced_gpus_reaches_transformers_loop(monkeypatch):
    fast, sums = checked_pair("llama")[1], []
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda flag, op: sums.append(flag))
    with counting() as counts:
        run(fast, tokens(1, 5), synced_gpus=True)
    assert not counts and len(sums) == 9


@pytest.mark.parametrize("helper", ["lookup", "assistant"])
def test_guessed_tokens_are_checked_on_the_decode_kernels(helper, monkeypatch):
    plain, fast = checked_pair("llama")
    ids, prefills, prefill = tokens(1, 3).repeat(1, 3), [], decoder.Decoder._prefill
    settings = {"prompt_lookup_num_tokens": 3} if helper == "lookup" else {"assistant_model": model("llama").cuda()}
    ids = run(plain, ids, max_new_tokens=30).sequences
    run(fast, ids, max_new_tokens=12, **settings)
    monkeypatch.setattr(decoder.Decoder, "_prefill", lambda *given: (prefills.append(1), prefill(*given))[1])
    with fused_steps() as served:
        got = run(fast, ids, max_new_tokens=12, **settings)
    assert got.sequences.equal(run(plain, ids, max_new_tokens=12).sequences)
    assert len(prefills) == 1 and max(served[1:]) > 1


def test_gpt_2_still_raises_past_its_last_position():
    for made in checked_pair("gpt2", n_positions=12):
        streamer = Streamer()
        with pytest.raises(IndexError):
            run(made, tokens(1, 5), streamer=streamer, max_new_tokens=20)
        assert len(streamer.seen) == 1 + 8


@pytest.mark.parametrize(
    ("setting", "wrong"),
    [("penalty", 1), ("temperature", 0.8), ("top_k", 21), ("top_k", 19), ("dropped_share", 0), ("min_p", 0)],
)
def test_a_sampler_that_goes_wrong_is_not_used(setting, wrong, monkeypatch, capfd):
    plain, fast = checked_pair("llama")
    launch = sampler.launch_on
    monkeypatch.setattr(
        sampler, "launch_on", lambda *given: (setattr(given[2].processing, setting, wrong), launch(*given))
    )
    settings = {"do_sample": True, "top_k": 20, "temperature": 0.75, "repetition_penalty": 1.2}
    settings |= {"dropped_share": {"top_p": 0.8}, "min_p": {"min_p": 0.3}}.get(setting, {})
    for _ in range(2):
        assert not compare(plain, fast, tokens(1, 5), **settings)
    assert capfd.readouterr().err.count("runs transformers' loop, because our sampler chose other tokens") == 1


@pytest.mark.parametrize(
    "fault", [lambda call: setattr(call.embedding, "scale", 1.2), lambda call: setattr(call, "step_count", 5)]
)
def test_an_embedding_or_a_head_that_goes_wrong_is_not_used(fault, monkeypatch, capfd):
    launch = stretch.launch_on
    monkeypatch.setattr(stretch, "launch_on", lambda *given: (fault(given[2]), launch(*given)))
    plain = model("llama")
    assert compare(plain.cuda(), engine_of(plain), tokens(1, 5)) == {"loops": 1}
    assert capfd.readouterr().err.count("runs its own embedding and head") == 1
