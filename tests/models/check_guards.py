"""Every change to a model, to transformers or to a cache counts, and the log says why."""

import copy
import gc
import logging

import pytest
import torch
import transformers
from check_ownership import assert_same, both_kinds, proved
from tiny_models import assert_close, call, decode, engine_of, fused_steps, model, pair, since, tokens
from transformers.models.llama import modeling_llama

import ds_rocm_compat
from ds_rocm_compat.models.engines import inference
from ds_rocm_compat.models.fused import decoder

EAGER = {"attn_implementation": "eager"} if since("4.36") else {}
PATCHED = [
    ("4.31", lambda: modeling_llama, "rotate_half"),
    ("4.31", lambda: modeling_llama, "apply_rotary_pos_emb"),
    ("4.36", lambda: transformers.DynamicCache, "update"),
    ("4.56", lambda: transformers.cache_utils.DynamicLayer, "update"),
    ("4.53", lambda: modeling_llama, "create_causal_mask"),
]


@pytest.mark.parametrize(("owner", "name"), [row[1:] for row in PATCHED if since(row[0])])
def test_a_function_that_is_patched_later(owner, name, monkeypatch, capfd):
    plain, fast = proved("llama")
    own = getattr(owner(), name)
    with monkeypatch.context() as patch:
        patch.setattr(owner(), name, lambda *arguments, **settings: own(*arguments, **settings))
        assert_same(plain, fast, fused=False)
    assert f"{name} has been replaced by other code" in capfd.readouterr().err
    assert_same(plain, fast)


if since("4.52"):

    def test_an_attention_function_that_is_registered_later(monkeypatch):
        plain, fast = proved("llama")
        own = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"]
        blunt = lambda module, queries, *rest, **settings: own(module, queries / 9, *rest, **settings)  # noqa: E731
        monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", blunt)
        assert_same(plain, fast, fused=False)


def test_a_callable_on_a_block():
    plain, fast = proved("gpt2", activation_function="gelu")
    for made in (plain, fast):
        made.transformer.h[0].mlp.act.act = torch.relu
    assert_same(plain, fast, fused=False)


def test_a_buffer_on_a_block():
    plain, fast = proved("gpt2", **EAGER)
    has_mask = hasattr(plain.transformer.h[1].attn, "bias")
    for made in (plain, fast) if has_mask else ():
        made.transformer.h[1].attn.bias[..., 1] = 0
    assert_same(plain, fast, fused=not has_mask)


if since("4.34"):

    def test_a_wrapped_forward_with_a_sliding_window(monkeypatch, capfd):
        own = transformers.MistralModel.forward
        monkeypatch.setattr(transformers.MistralModel, "forward", lambda *given, **named: own(*given, **named))
        assert_same(*pair("mistral", sliding_window=4), fused=False)
        said = capfd.readouterr().err
        assert "MistralModel.forward has been replaced" in said and "takes the fused route" not in said


@both_kinds
def test_a_shallow_copy_runs_its_own_layers_and_outlives_the_original(family):
    def draft_of(made):
        draft, name = copy.copy(made.base_model), "h" if family == "gpt2" else "layers"
        draft._modules = {**draft._modules, name: draft._modules[name][:1]}
        return draft

    drafts, ids = list(map(draft_of, proved(family))), tokens(1, 6)
    gc.collect()
    with fused_steps(prompts=1):
        assert_close(*[call(drafts[index], ids)[0] for index in (1, 1, 0)][1:])
    assert "forward" not in vars(drafts[1]._replicate_for_data_parallel())


def test_each_hidden_state_has_its_own_memory():
    fast = proved("llama")[1]
    with fused_steps(exactly=2):
        states = decode(fast, tokens(1, 7), output_hidden_states=True)[-1].hidden_states
    assert all(state.untyped_storage().nbytes() == state.nbytes for state in states)


def keys_in(cache):
    return next(iter(cache))[0]


def test_new_data_in_a_caches_tensor():
    ids, results = tokens(1, 9), []
    for made in proved("llama", intermediate_size=4096):
        cache = decode(made, ids[:, :8])[-1][1]
        keys_in(cache).data = keys_in(cache) * 3
        results.append(call(made, ids[:, 8:], cache)[0])
    assert_close(*results[::-1])


if since("4.43"):

    @pytest.mark.parametrize("kept", [lambda keys: keys, lambda keys: keys[0, 1]], ids=["tensor", "view"])
    def test_a_write_to_a_cache_leaves_its_earlier_tensors(kept):
        fast, cache = proved("llama", intermediate_size=4096)[1], transformers.DynamicCache()
        for part in tokens(1, 9).split([5, 1, 1, 1, 1], 1):
            address = cache.get_seq_length() and keys_in(cache).data_ptr()
            call(fast, part, cache)
        assert keys_in(cache).data_ptr() == address  # with no other holder, it grows in place
        earlier = kept(keys_in(cache))
        with fused_steps(exactly=1):
            call(fast, tokens(1, 1), cache)
        keys_in(cache).zero_()
        assert earlier.count_nonzero() == earlier.numel()

    def test_a_cache_position_in_the_past():
        ids, position = tokens(1, 9), torch.tensor([3])
        results = [
            call(made, ids[:, 8:], call(made, ids[:, :8])[1], cache_position=position)[0]
            for made in proved("llama", **EAGER)
        ]
        assert_close(*results[::-1])


@pytest.mark.parametrize("fault", [lambda state: state.roll(1, -1), lambda state: state * torch.nan, lambda _: 1 / 0])
def test_kernels_that_go_wrong_are_not_used(fault, monkeypatch, capfd):
    run = decoder.Decoder.run
    monkeypatch.setattr(decoder.Decoder, "run", lambda *given, **named: list(map(fault, run(*given, **named))))
    plain, fast = pair("gpt2")
    assert_same(plain, fast, fused=False)
    assert_same(plain, fast, fused=False)
    assert capfd.readouterr().err.count("GPT2Model runs its own code") == 1


def test_a_passing_lack_of_memory(monkeypatch):
    def fail(*given, **named):
        raise torch.cuda.OutOfMemoryError("HIP out of memory.")

    plain, fast = pair("gpt2")
    with monkeypatch.context() as patch:
        patch.setattr(decoder.Decoder, "run", fail)
        assert_same(plain, fast, fused=False)
    assert_same(plain, fast)


def test_accelerate_reports_what_runs_and_why(capfd):
    plain = model("llama")
    fast = copy.deepcopy(plain)
    report = ds_rocm_compat.accelerate(torch.nn.ModuleList([fast]))
    assert not report.is_fused and "call `.cuda()`" in report.routes[0].reason
    assert capfd.readouterr().err == f"ds-rocm-compat: {report}\n"
    assert_same(plain, fast.cuda())
    assert str(ds_rocm_compat.accelerate(fast)) == "LlamaModel takes the fused route"
    assert capfd.readouterr().err.count("takes the fused route") == 1
    assert "holds none of these models" in str(ds_rocm_compat.accelerate(model("opt")))
    with pytest.raises(TypeError, match="takes a torch module"):
        ds_rocm_compat.accelerate("gpt2")


def test_no_warning_for_an_app_that_calls_eval_after_init_inference(capfd):
    plain = model("gpt2")
    assert_same(plain, engine_of(copy.deepcopy(plain).train()).module.eval())
    said = capfd.readouterr().err
    assert "takes the fused route" in said and "own code" not in said


def test_accelerate_changes_nothing_on_another_torch(monkeypatch, capfd):
    monkeypatch.setattr(torch.version, "hip", None)
    made = model("llama").cuda()
    before = [list(vars(module)) for module in made.modules()]
    assert "not built for ROCm" in str(ds_rocm_compat.accelerate(made))
    assert [list(vars(module)) for module in made.modules()] == before and "ds-rocm" not in capfd.readouterr().err


def test_the_apps_own_handler_gets_the_messages(monkeypatch, capfd):
    records, handler = [], logging.Handler()
    handler.emit = records.append
    monkeypatch.setattr(logging.root, "handlers", [handler])
    inference._suggest_kernels.cache_clear()
    for _ in range(2):
        engine_of(model("llama"), replace_with_kernel_inject=False)
    (message,) = [record.getMessage() for record in records if record.name == "ds_rocm_compat"]
    assert "faster with `replace_with_kernel_inject=True`" in message and "ds-rocm" not in capfd.readouterr().err
