"""What apps do with a model that has DeepSpeed's layers, and what `init_inference` does on every route."""

import copy
import gc
import io
import json
import re
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import deepspeed
import pytest
import safetensors.torch
import torch
import transformers
from tiny_models import (
    TOLERANCE,
    assert_close,
    call,
    decode,
    engine_of,
    generate,
    logits,
    model,
    route_of,
    since,
    tokens,
)

from ds_rocm_compat.messages import CompatError

LLAMA = {"num_key_value_heads": 4}


@pytest.fixture(autouse=True)
def not_fused(monkeypatch):
    monkeypatch.setenv("DS_ROCM_COMPAT_FUSED", "0")


def pair(family="gpt2", dtype=torch.float32, **settings):
    plain = model(family, **{**(LLAMA if family == "llama" else {}), **settings})
    fast = engine_of(plain, dtype, max_out_tokens=4).module
    assert route_of(fast) == "layers"
    return plain, fast


def assert_same(plain, fast, dtype=torch.float32, length=8):
    ids = tokens(2, length)
    assert_close(logits(fast, ids, prompt=length - 3), logits(plain, ids, prompt=length - 3), dtype)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_each_dtype(family, dtype):
    assert_same(*pair(family, dtype), dtype)


def test_a_text_longer_than_deepspeeds_cache():
    assert_same(*pair(n_positions=1100), length=1026)


def test_hidden_states():
    ids = tokens(1, 6)
    assert_close(
        *(torch.stack(decode(made, ids, output_hidden_states=True)[-1].hidden_states) for made in pair()[::-1])
    )


@pytest.mark.parametrize("models", [1, 2])
def test_threads(models):
    pairs, texts = [pair() for _ in range(models)], tokens(12, 1, 14)
    with ThreadPoolExecutor(2) as pool:
        got = list(pool.map(torch.no_grad()(lambda index: logits(pairs[index % models][1], texts[index])), range(12)))
    assert_close(torch.stack(got), torch.stack([logits(pairs[index % models][0], texts[index]) for index in range(12)]))


def test_texts_that_fork():
    ids, results = tokens(1, 9), []
    for made in pair()[::-1]:
        parent = decode(made, ids[:, :6])[-1][1]
        shared = [tuple(layer[:2]) for layer in parent]

        def twin(shared=shared, parent=parent):
            if isinstance(parent, tuple):
                return parent
            cache = copy.deepcopy(parent, {id(tensor): tensor for layer in shared for tensor in layer})
            return cache

        children = [call(made, ids[:, index, None], twin())[1] for index in (6, 7)]
        results.append(torch.cat([call(made, ids[:, 8:], cache)[0] for cache in children]))
    assert_close(*results)


def test_no_memory_outlives_the_cache_and_the_model():
    gc.collect()
    before = torch.cuda.memory_allocated()
    fast = pair()[1]
    decode(fast, tokens(2, 40), prompt=38)
    fast.cpu(), gc.collect()
    assert torch.cuda.memory_allocated() == before


def test_pickling_copying_and_saving(tmp_path):
    plain, fast = pair()
    torch.save(fast, file := io.BytesIO())
    assert_same(plain, torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert_same(plain, copy.deepcopy(fast))
    for part in (fast, fast.transformer):
        with pytest.raises(CompatError, match="before init_inference"):
            part.save_pretrained(tmp_path)
        with pytest.raises(CompatError, match="random blocks"):
            part.state_dict()
    with pytest.raises(CompatError, match="no place for transformer.h.0"):
        fast.load_state_dict(plain.state_dict(), strict=False)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_gradients_may_be_on_until_backward(family):
    plain, fast = pair(family)
    with torch.enable_grad():
        assert_close((got := call(fast, ids := tokens(1, 6))[0]).detach(), plain(ids)[0].detach())
        with pytest.raises(CompatError, match="no gradients"):
            got.sum().backward()


def test_a_head_can_be_trained_on_frozen_layers():
    ids, gradients = tokens(1, 6), []
    for made in pair("llama")[::-1]:
        made.model.requires_grad_(False)
        with torch.enable_grad():
            call(made, ids)[0].square().sum().backward()
        gradients.append(made.lm_head.weight.grad)
    assert_close(*gradients)


def test_another_engine_in_between():
    plain, fast = pair()
    deepspeed.init_inference(model("gpt2"), dtype=torch.float32)
    assert_same(plain, fast)


def test_weights_that_others_hold_are_not_changed():
    made = model("llama", **LLAMA).cuda()
    held, copies = made.state_dict(), copy.deepcopy(made.state_dict())
    assert (
        route_of(deepspeed.init_inference(made, dtype=torch.float32, replace_with_kernel_inject=True).module)
        == "layers"
    )
    assert all(held[name].equal(copies[name]) for name in held)


if since("4.52"):

    @pytest.mark.parametrize("implementation", ["sdpa", "eager"])
    @pytest.mark.parametrize("family", ["gpt2", "llama"])
    def test_a_mask_that_is_not_causal(family, implementation):
        ids, mask = tokens(1, 10), torch.zeros(1, 1, 10, 10)
        assert_close(
            *(
                call(made, ids, attention_mask=mask)[0]
                for made in pair(family, attn_implementation=implementation)[::-1]
            )
        )

    def test_a_static_cache_raises():
        with pytest.raises(CompatError, match="DynamicCache"):
            generate(pair()[1], tokens(1, 4), cache_implementation="static", disable_compile=True)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_output_attentions_raises(family):
    fast = pair(family, auto=transformers.AutoModel, **({"intermediate_size": 256} if family == "bert" else {}))[1]
    with pytest.raises(CompatError, match="output_attentions"):
        fast(tokens(1, 4).cuda(), output_attentions=True)


def with_a_hook(made):
    made.transformer.h[1].mlp.register_forward_hook(lambda module, args, output: -output)


def with_another_epsilon(made):
    made.transformer.h[1].ln_2.eps = 0.5


def with_a_shared_block(made):
    made.transformer.h[0].mlp = torch.nn.Sequential(made.transformer.h[1].mlp)


def with_another_function(made):
    made.transformer.h[1].mlp.act.act = torch.relu


def with_other_frequencies(made):
    for name, buffer in made.named_buffers():
        buffer *= 0.5 if name.endswith("inv_freq") else 1


def with_a_rotary_hook(made):
    rotary = next(module for name, module in made.named_modules() if name.endswith("rotary_emb"))
    rotary.register_forward_hook(lambda module, args, output: output[::-1])


def with_a_method_of_its_own(made):
    attention = made.transformer.h[0].attn
    attention._attn = lambda queries, keys, values, *others, **options: (queries, None)


@pytest.mark.parametrize(
    ("family", "settings", "change"),
    [
        *(("gpt2", {}, change) for change in (with_a_hook, with_another_epsilon, with_a_shared_block)),
        ("gpt2", {"activation_function": "gelu"}, with_another_function),
        *(("llama", LLAMA, change) for change in (with_other_frequencies, with_a_rotary_hook)),
        ("gptj", {"rotary_dim": 8}, with_a_method_of_its_own),
    ],
)
def test_a_changed_model_is_left_as_it_is(family, settings, change, capfd):
    plain = model(family, **settings)
    change(plain)
    fast = engine_of(plain).module
    assert route_of(fast) == "untouched" and re.search("because (block |rotary_emb)", capfd.readouterr().err)
    assert_same(plain, fast)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("llama", {}, "grouped keys"),
        ("gpt2", {"n_inner": 96}, "4 times as wide"),
        ("llama", {**LLAMA, "attention_bias": True}, "attention_bias=True"),
    ],
)
def test_the_log_names_the_cause(family, settings, cause, capfd):
    engine_of(model(family, **settings))
    assert cause in capfd.readouterr().err


def test_remote_code_that_deepspeed_knows_is_left_as_it_is(monkeypatch):
    from deepspeed.module_inject.containers.internlm import InternLMLayerPolicy

    plain, remote = model("llama", **LLAMA), types.ModuleType("transformers_modules.modeling_internlm")
    for module, name in (
        (plain.model, "InternLMModel"),
        *((block, "InternLMDecoderLayer") for block in plain.model.layers),
    ):
        module.__class__ = vars(remote).setdefault(name, type(name, (type(module),), {"__module__": remote.__name__}))
    monkeypatch.setitem(sys.modules, remote.__name__, remote)
    monkeypatch.setattr(InternLMLayerPolicy, "_orig_layer_class", [remote.InternLMDecoderLayer])
    fast, ids = engine_of(plain).module, tokens(1, 5)
    assert route_of(fast) == "untouched"
    assert generate(fast, ids, num_beams=3).equal(generate(plain, ids, num_beams=3))


def test_the_trial_draws_none_of_the_apps_random_numbers():
    plain, state = model("gpt2"), torch.get_rng_state()
    engine_of(plain)
    assert torch.get_rng_state().equal(state)


ROUTES = pytest.mark.parametrize("route", ["fused", "layers", "untouched"])


def engine_on(route, made, monkeypatch, dtype=torch.float32, **options):
    monkeypatch.setenv("DS_ROCM_COMPAT_FUSED", str(int(route == "fused")))
    return deepspeed.init_inference(made, dtype=dtype, replace_with_kernel_inject=route != "untouched", **options)


@ROUTES
def test_a_model_stays_on_its_gpu(route, monkeypatch):
    plain = model("gpt2")
    fast = engine_on(route, copy.deepcopy(plain).to("cuda:1"), monkeypatch).module
    assert {str(weight.device) for weight in fast.parameters()} == {"cuda:1"} and route_of(fast) == route
    assert torch.cuda.current_device() == 0
    assert_same(plain, fast)


@ROUTES
def test_buffers_are_not_rounded(route, monkeypatch):
    plain = model("llama", **LLAMA)
    buffers = dict(engine_on(route, copy.deepcopy(plain), monkeypatch, torch.float16).module.named_buffers())
    assert (buffers or route == "layers") and all(
        value.cpu().equal(plain.get_buffer(name)) for name, value in buffers.items()
    )


def on_meta(plain):
    with torch.device("meta"):
        return type(plain)(plain.config).eval()


def shards(weights, folder):
    items = [(name, value.clone()) for name, value in weights.items()]
    torch.save(dict(items[::2]), folder / "a.bin")
    safetensors.torch.save_file(dict(items[1::2]), folder / "b.safetensors")
    return {"type": "DS_MODEL", "checkpoints": ["a.bin", "b.safetensors"], "version": 1.0, "base_dir": str(folder)}


@ROUTES
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_checkpoint_fills_a_model_on_the_meta_device(family, route, tmp_path, monkeypatch):
    plain = model(family, **(LLAMA if family == "llama" else {}))
    weights = (plain if family == "llama" else plain.transformer).state_dict()  # GPT-2's head is tied
    (tmp_path / "list.json").write_text(json.dumps(shards(weights, tmp_path)))
    fast = engine_on(route, on_meta(plain), monkeypatch, checkpoint=str(tmp_path / "list.json")).module
    assert route_of(fast) == route
    assert_same(plain, fast)


@ROUTES
def test_a_checkpoint_that_lacks_a_weight_raises(route, tmp_path, monkeypatch):
    plain = model("llama", **LLAMA)
    weights, made = (
        {name: value for name, value in plain.state_dict().items() if "1.mlp.up" not in name},
        on_meta(plain),
    )
    with pytest.raises(CompatError, match="has no model.layers.1.mlp.up_proj.weight"):
        engine_on(route, made, monkeypatch, checkpoint=shards(weights, tmp_path))
    assert all(weight.is_meta for weight in made.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("family", "settings"), [("gpt2", {}), ("gptj", {"rotary_dim": 8}), ("llama", LLAMA), ("opt", {"ffn_dim": 256})]
)
def test_a_checkpoint_that_deepspeed_wrote_for_its_layers(family, settings, dtype, tmp_path, monkeypatch):
    plain = model(family, **settings)
    engine_of(plain, dtype, save_mp_checkpoint_path=str(tmp_path))
    described = str(tmp_path / "ds_inference_config.json")
    assert_same(plain, engine_on("layers", on_meta(plain), monkeypatch, dtype, checkpoint=described).module, dtype)


def test_such_a_checkpoint_is_whole_or_refused(tmp_path, monkeypatch):
    plain = model("opt", ffn_dim=256)
    with pytest.raises(CompatError, match="replace_with_kernel_inject is off"):
        engine_of(plain, save_mp_checkpoint_path=str(tmp_path), replace_with_kernel_inject=False)
    engine_of(plain, save_mp_checkpoint_path=str(tmp_path))
    described = json.loads((tmp_path / "ds_inference_config.json").read_text())
    files = [tmp_path / name for name in (*described["checkpoints"]["tp"], *described["checkpoints"]["non_tp"])]
    for lost, complaint in (("1.mlp.inter_w", "lacks"), ("embed_positions", "has no")):
        for file in files:
            torch.save({name: value for name, value in torch.load(file).items() if lost not in name}, file)
        with pytest.raises(CompatError, match=complaint):
            engine_on("layers", on_meta(plain), monkeypatch, checkpoint=described)
    with pytest.raises(CompatError, match="grouped keys"):
        engine_of(model("llama"), save_mp_checkpoint_path=str(tmp_path))


@pytest.mark.parametrize("route", ["fused", "untouched"])
def test_weights_that_are_loaded_afterwards(route, monkeypatch):
    plain = model("llama", tie_word_embeddings=True)
    fast = engine_on(route, on_meta(plain), monkeypatch).module
    fast.model.load_state_dict(plain.model.state_dict())
    assert_same(plain, fast)
