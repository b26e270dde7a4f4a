"""Our loop under `generate` leaves what the plain model's does. These also run on NVIDIA."""

import copy
import gc
import importlib
import os
import random
import signal
import sys
import threading
import weakref

import pytest
import torch
import transformers
from loops import Streamer, assert_same, assert_same_cache, checked_pair, compare, counting, run
from tiny_models import CACHE, VOCABULARY, engine_of, model, tokens

from ds_rocm_compat.models.fused import families

SAMPLING = {"do_sample": True, "top_k": 20, "top_p": 0.85, "temperature": 0.75, "repetition_penalty": 1.5}


def model_type(name, family):
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    return getattr(module, family.prefix + family.causal_lm).config_class.model_type


FAMILIES = [model_type(*row) for row in families.FAMILIES.items() if families.is_readable(row[1])]


def drawn_call(draw):
    batch, length = draw.choice((1, 1, 2, 3, 5)), draw.randint(2, 7)
    mask = (
        torch.arange(length)
        >= torch.tensor([draw.randrange(length) * draw.randint(0, 1) for _ in range(batch)])[:, None]
    ).long()
    settings = {
        "attention_mask": mask,
        "do_sample": draw.random() < 0.7,
        "max_new_tokens": draw.randint(1, 12),
        "min_new_tokens": draw.choice((0, 0, 4)),
        "eos_token_id": draw.sample(range(VOCABULARY), draw.choice((1, 2, 12, 30))),
        "pad_token_id": draw.randrange(VOCABULARY),
        "repetition_penalty": draw.choice((1.0, 1.0, 0.8, 1.3, 10.0)),
    }
    if settings["do_sample"]:
        settings["temperature"], settings["top_k"] = draw.choice((1.0, 0.3, 1.7)), draw.choice((0, 1, 5, 50, 500))
        settings["top_p"], settings["min_p"] = draw.choice((1.0, draw.random())), draw.choice((None, draw.random() / 2))
        settings["num_return_sequences"] = draw.choice((1, 1, 2)) if batch < 3 else 1
    return tokens(batch, length), settings


@pytest.mark.parametrize("family", FAMILIES)
def test_drawn_calls(family):
    draw = random.Random(family)
    has_window = getattr(transformers.AutoConfig.for_model(family), "sliding_window", None)
    plain = model(family, **{"sliding_window": 9} if has_window else {})
    engine, native = engine_of(plain), 0
    for seed in range(6):
        ids, settings = drawn_call(draw)
        counts = compare(plain.cuda(), (engine, engine.module)[seed % 2], ids, seed=seed, **settings)
        assert counts["loops"] == 1, settings
        native += counts["native"]
    assert native


def test_a_token_takes_few_python_calls():
    fast, ids = checked_pair("llama")[1], tokens(1, 4)

    def python_calls(count):
        events = []
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            run(fast, ids, streamer=False, max_new_tokens=count, **SAMPLING)
        finally:
            sys.setprofile(None)
        return events.count("call")

    python_calls(4)
    assert 5 < (python_calls(24) - python_calls(4)) / 20 <= 40


@pytest.mark.parametrize("family", sorted({"gpt2", "mistral", "gemma3_text"} & {*FAMILIES}))
def test_a_padded_text_that_outgrows_its_buffers_and_its_window(family):
    plain, fast = checked_pair(family, **{} if family == "gpt2" else {"sliding_window": 20})
    mask = torch.tensor([[1] * 5, [0, 0, 1, 1, 1]])
    assert compare(plain, fast, tokens(2, 5), attention_mask=mask, max_new_tokens=75, **SAMPLING)["native"] == 72


def test_each_new_variant_of_a_kernel_has_its_self_check():
    plain, fast = checked_pair("llama", head_dim=256)
    assert compare(plain, fast, tokens(1, 155), max_new_tokens=12)["native"] == 11 - 2


def test_a_chat_goes_on_from_its_cache():
    outcomes, turns = [], tokens(2, 1, 5)
    for made in checked_pair("llama"):
        cache = transformers.DynamicCache()
        with counting() as counts:
            first = run(made, turns[0], **{CACHE: cache}, **SAMPLING)
            outcomes.append(run(made, torch.cat([first.sequences, turns[1]], 1), **{CACHE: cache}, **SAMPLING))
        assert outcomes[-1].cache is cache
    assert counts == {"loops": 2, "native": 14}
    assert_same(*outcomes[::-1])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_embeddings_for_a_prompt_and_the_callers_positions(family):
    plain, fast = checked_pair(family)
    given = {"inputs_embeds": torch.randn(1, 5, 64), "attention_mask": torch.ones(1, 5).long()}
    assert compare(plain, fast, None, **given, **SAMPLING) == {"loops": 1, "native": 7}
    assert compare(plain, fast, tokens(1, 5), position_ids=torch.arange(5)[None] * 3)["loops"] == 1


def test_token_types_and_autocast_call_forward():
    plain, fast = checked_pair("gpt2")
    assert compare(plain, fast, tokens(1, 5), token_type_ids=tokens(1, 5)) == {"loops": 1}
    with torch.autocast("cuda", torch.float16), counting() as counts:
        run(fast, tokens(1, 5))
    assert counts == {"loops": 1}


def test_phi_3_reads_the_text_anew_where_it_does():
    plain, fast = checked_pair("phi3", original_max_position_embeddings=12)
    assert compare(plain, fast, tokens(1, 5), max_new_tokens=14)["native"] >= 7


def test_nan_raises_and_a_streamer_sees_nothing_of_it():
    fast = checked_pair("llama")[1]
    streamer = Streamer(3, lambda: fast.lm_head.weight.data[5].fill_(torch.nan))
    with pytest.raises(RuntimeError, match="nan"):
        run(fast, tokens(1, 5), streamer=streamer, **SAMPLING)
    assert len(streamer.seen) == 1 + 4  # the loop is one token ahead


def test_ctrl_c_leaves_a_whole_cache():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    ids, caches = tokens(1, 5), []
    for made in checked_pair("llama"):
        caches.append(transformers.DynamicCache())
        with pytest.raises(KeyboardInterrupt):
            run(made, ids, streamer=Streamer(4, lambda: signal.raise_signal(signal.SIGINT)), **{CACHE: caches[-1]})
    assert_same_cache(*caches[::-1])
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        run(made, ids, streamer=False, max_new_tokens=10**12)


def test_threads_share_a_model():
    plain, fast = checked_pair("llama")
    prompts, got = tokens(3, 1, 5), {}
    threads = [threading.Thread(target=lambda i=i: got.update({i: run(fast, prompts[i])})) for i in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for index, ids in enumerate(prompts):
        assert got[index].sequences.equal(run(plain, ids).sequences)


def test_generate_outlives_its_model_which_otherwise_goes_at_once():
    plain, fast = checked_pair("llama")
    ids, fast = tokens(1, 5).cuda(), copy.deepcopy(fast)
    generate, weight = fast.generate, weakref.ref(fast.lm_head.weight)
    gc.disable()
    try:
        del fast
        assert generate(ids, max_new_tokens=6).equal(plain.generate(ids, max_new_tokens=6))
        del generate
        assert weight() is None
    finally:
        gc.enable()
