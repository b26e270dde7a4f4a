"""On the fused route the model stays the user's, and the KV cache the caller's."""

import copy
import functools
import gc
import inspect
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import deepspeed
import pytest
import safetensors.torch
import torch
import transformers
from tiny_models import (
    FAMILIES,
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
from torch.multiprocessing.reductions import StorageWeakRef

both_kinds = pytest.mark.parametrize("family", ["gpt2", "llama"])


def proved(family, **settings):
    plain, fast = pair(family, **settings)
    with fused_steps(exactly=1):
        decode(fast, tokens(1, 7))
    return plain, fast


def assert_same(plain, fast, fused=True, dtype=torch.float32):
    ids = tokens(1, 8)
    with fused_steps(at_least=2) if fused else fused_steps(exactly=0, prompts=0):
        assert_close(logits(fast, ids), logits(plain, ids), dtype)


def fork(cache):
    """Shares the tensors."""
    if isinstance(cache, tuple):
        return cache
    twin = copy.copy(cache)
    vars(twin).update({name: list(value) for name, value in vars(cache).items() if isinstance(value, list)})
    if hasattr(twin, "layers"):
        twin.layers = list(map(copy.copy, twin.layers))
    return twin


@both_kinds
def test_the_modules_and_weights_stay_as_they_are(family):
    made = model(family).cuda()

    def state():
        weights = [(id(weight), weight.data_ptr(), weight.stride()) for weight in made.parameters()]
        return list(made.modules()), weights, list(made.state_dict()), inspect.signature(made.base_model.forward)

    before = state()
    assert deepspeed.init_inference(made, dtype=torch.float32, replace_with_kernel_inject=True).module is made
    with fused_steps(exactly=2):
        decode(made, tokens(1, 8))
    assert state() == before
    safetensors.torch.save(made.base_model.state_dict())


def pickled(made, folder):
    torch.save(made, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def saved(made, folder):
    made.save_pretrained(folder)
    return engine_of(type(made).from_pretrained(folder)).module


@both_kinds
@pytest.mark.parametrize(
    "copied", [pickled, saved, lambda made, _: copy.deepcopy(made)], ids=["pickle", "save", "deepcopy"]
)
def test_a_copy_has_a_life_of_its_own(family, copied, tmp_path):
    plain, fast = proved(family)
    twin = copied(fast, tmp_path)
    for weight in fast.parameters():
        weight.zero_()
    assert_same(plain, twin)


@both_kinds
def test_to_the_cpu_and_back_and_to_another_dtype(family):
    plain, fast = proved(family)
    memory = [StorageWeakRef(weight.untyped_storage()) for weight in fast.parameters()]
    assert_same(plain, fast.cpu(), fused=False)
    assert all(storage.expired() for storage in memory)
    assert_same(plain, fast.cuda())
    assert_same(plain, fast.half(), dtype=torch.float16)


def test_a_deleted_model_goes_at_once():
    fast = proved("gpt2")[1]
    body = weakref.ref(fast.base_model)
    gc.collect()  # DeepSpeed's own cycles
    gc.disable()
    try:
        del fast
        assert body() is None
    finally:
        gc.enable()


def blocks(made):
    return made.base_model.h if hasattr(made.base_model, "h") else made.base_model.layers


def projection(made):
    return blocks(made)[1].attn.c_proj if hasattr(made.base_model, "h") else blocks(made)[1].self_attn.o_proj


def last_norm(made):
    return made.base_model.ln_f if hasattr(made.base_model, "h") else made.base_model.norm


def set_epsilons(made):
    for norm in made.modules():
        for name in {"eps", "variance_epsilon"} & vars(norm).keys():
            for value in ("0.5", "0.25"):  # the second may get the address of the one that the plan saw
                setattr(norm, name, float(value))


def scale_frequencies(made):
    for name, buffer in made.named_buffers():
        if "inv_freq" in name or "sin_cached" in name:
            buffer.mul_(0.5)


def flipped(made):
    return {
        name: value.flip(0) if value.is_floating_point() and "inv_freq" not in name else value
        for name, value in made.state_dict().items()
    }


class Adapter(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) + x


def add_adapter(made):
    blocks(made)[1].mlp = Adapter(blocks(made)[1].mlp)


def double_forward(module):
    module.forward = functools.wraps(module.forward)(lambda x, own=module.forward: 2 * own(x))


SERVED_CHANGES = {
    "in-place": lambda made: projection(made).weight.data.mul_(2),
    "data": lambda made: setattr(projection(made).weight, "data", projection(made).weight.data * 2),
    "transposed": lambda made: setattr(projection(made).weight, "data", projection(made).weight.data.t()),
    "parameter": lambda made: setattr(projection(made), "bias", torch.nn.Parameter(torch.arange(64.0).to(made.device))),
    "state-dict": lambda made: made.load_state_dict(flipped(made)),
    "assigned-state-dict": lambda made: made.load_state_dict(flipped(made), assign=True),
    "epsilon": set_epsilons,
    "frequencies": scale_frequencies,
    "last-norm": lambda made: setattr(last_norm(made).weight, "data", last_norm(made).weight.data * 2),
    "last-norm-hook": lambda made: last_norm(made).register_forward_hook(lambda module, args, output: -output),
}
OTHER_CHANGES = {
    "adapter": add_adapter,
    "hook": lambda made: projection(made).register_forward_hook(lambda module, args, output: -output),
    "pre-hook": lambda made: projection(made).register_forward_pre_hook(lambda module, args: -args[0]),
    "forward": lambda made: double_forward(projection(made)),
    "weight-norm": lambda made: torch.nn.utils.parametrizations.weight_norm(projection(made)),
    "strided": lambda made: setattr(projection(made).weight, "data", projection(made).weight.data.repeat(1, 2)[:, ::2]),
}


@both_kinds
@pytest.mark.parametrize("change", [*SERVED_CHANGES, *OTHER_CHANGES])
def test_a_change_counts_at_the_next_token(family, change):
    plain, fast = proved(family)
    for made in (plain, fast):
        (SERVED_CHANGES | OTHER_CHANGES)[change](made)
    assert_same(plain, fast, fused=change in SERVED_CHANGES)


@both_kinds
def test_a_patched_class_and_a_hook_on_every_module(family, monkeypatch):
    plain, fast = proved(family)
    kind = type(blocks(fast)[0].mlp)
    with monkeypatch.context() as patch:
        patch.setattr(kind, "forward", functools.wraps(kind.forward)(lambda self, x, own=kind.forward: -own(self, x)))
        assert_same(plain, fast, fused=False)
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, out: -out if type(module) is kind else out
    ):
        assert_same(plain, fast, fused=False)
    assert_same(plain, fast)


@both_kinds
def test_calls_that_the_kernels_do_not_serve(family, capfd):
    plain, fast = proved(family, **({"attn_implementation": "eager"} if since("4.36") else {}))
    ids = tokens(1, 7)
    with fused_steps(exactly=0):
        attentions = [decode(made, ids, output_attentions=True)[-1].attentions[1] for made in (fast, plain)]
        assert_close(*attentions)
        with torch.enable_grad():
            assert decode(fast, ids)[-1][0].requires_grad
        decode(fast.train(), ids)
    said = capfd.readouterr().err
    assert [said.count(words) for words in ("output_attentions", "gradients are on", "training mode")] == [1, 1, 1]
    assert_same(plain, fast.eval())


if since("4.52") and transformers.__version__ != "5.17.0":  # where the plain model fails to compile too

    def test_torch_compile_sees_the_models_own_code():
        plain, fast = proved("llama")
        in_one_graph = not since("5")  # this torch cannot trace even the plain model's decorators there
        ids, compiled = tokens(1, 4), torch.compile(fast.cpu(), backend="eager", fullgraph=in_one_graph)
        assert_close(compiled(ids, use_cache=False)[0], plain(ids)[0])


if since("4.52"):

    def test_a_static_cache_and_a_4d_mask():
        plain, fast = proved("llama")
        ids, mask = tokens(1, 4), torch.tensor([0, -1e30, 0, 0, 0]).view(1, 1, 1, 5)
        with fused_steps(exactly=0):
            assert generate(fast, ids, cache_implementation="static", disable_compile=True).equal(generate(plain, ids))
            assert_close(
                *(call(made, ids[:, :1], call(made, ids)[1], attention_mask=mask)[0] for made in (fast, plain))
            )


@pytest.mark.parametrize("family", [family for family in FAMILIES if family in ("gpt2", "llama", "mistral")])
def test_texts_that_fork_and_take_turns(family):
    plain, fast = proved(family, **({"sliding_window": 6} if family == "mistral" else {}))
    ids, results = tokens(1, 30), []
    for made in (fast, plain):
        caches, outputs = [decode(made, ids[:, :8])[-1][1]], []
        with fused_steps(exactly=12 * (made is fast)):
            for step, parent in enumerate([0, 0, 1, 2, 1, 3, 4, 0, 6, 6, 9, 10]):
                last, cache = call(made, ids[:, 8 + step, None], fork(caches[parent]))[:2]
                caches.append(cache), outputs.append(last)
        with torch.enable_grad():
            outputs.append(
                call(made, ids[:, :3], caches[-1])[0].detach()
            )  # the model's own code goes on from our views
        results.append(torch.cat(outputs, 1))
    assert_close(*results)


def test_the_newest_views_grow_in_place_and_go_with_the_cache():
    fast = proved("gpt2", n_inner=4096)[1]
    cache = decode(fast, tokens(1, 7))[-1][1]
    address = next(iter(cache))[0].data_ptr()
    cache = call(fast, tokens(1, 1), cache)[1]
    assert next(iter(cache))[0].data_ptr() == address
    memory = [StorageWeakRef(tensor.untyped_storage()) for layer in cache for tensor in layer[:2]]
    del cache
    assert all(storage.expired() for storage in memory)


if since("4.43"):

    def test_a_cropped_cache():
        ids, results = tokens(1, 9), []
        for made in proved("llama"):
            cache = transformers.DynamicCache()
            for part in ids.split([5, 1, 1, 1, 1], 1):
                call(made, part, cache)
            kept = fork(cache)
            cache.crop(-2)
            results.append(torch.cat([call(made, ids[:, :1], each)[0].cpu() for each in (cache, kept)]))
        assert_close(*results[::-1])


def test_threads_that_share_models_and_a_prompt():
    pairs, ids = [proved("gpt2"), proved("llama")], tokens(12, 1, 4)
    prompts = [[decode(made, ids[0].repeat(1, 2))[-1][1] for made in models] for models in pairs]

    @torch.no_grad()
    def speak(index, which):
        made, cache = pairs[index % 2][which], fork(prompts[index % 2][which])
        for token in ids[index].split(1, 1):
            last, cache = call(made, token, cache)[:2]
        return last.cpu()

    with fused_steps(exactly=48), ThreadPoolExecutor(4) as pool:
        got = list(pool.map(speak, range(12), [1] * 12))
    assert_close(torch.stack(got), torch.stack([speak(index, 0) for index in range(12)]))


def test_inference_mode_and_then_not():
    plain, fast = proved("llama")
    ids = tokens(1, 9)
    with fused_steps(exactly=4):
        with torch.inference_mode():
            cache = decode(fast, ids[:, :8])[-1][1]
        assert_close(call(fast, ids[:, 8:], cache)[0], call(plain, ids)[0][:, 8:])
