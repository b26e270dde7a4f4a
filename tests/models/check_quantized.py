"""Models that we quantize compute what their dequantized weights do, and stay ordinary models."""

import copy
import gc
import io

import deepspeed
import pytest
import torch
import transformers
from tiny_models import (
    FAMILIES,
    assert_close,
    call,
    engine_of,
    error,
    fused_steps,
    generate,
    logits,
    model,
    route_of,
    since,
    tokens,
)

import ds_rocm_compat
from ds_rocm_compat.messages import CompatError
from ds_rocm_compat.models.fused import quantized_linear
from ds_rocm_compat.models.fused.quantized_linear import QuantizedLinear

FP16, BF16 = torch.float16, torch.bfloat16
each_width = pytest.mark.parametrize("bits", [4, 8])


def plain_model(family, **settings):
    return model(family, **{"n_inner" if family == "gpt2" else "intermediate_size": 160, **settings})


def quantized(plain, bits=4):
    made = copy.deepcopy(plain)
    assert ds_rocm_compat.accelerate(made, weights=f"int{bits}").is_fused
    return made


def layers_of(made):
    return {path: module for path, module in made.named_modules() if type(module) is QuantizedLinear}


def dequantized(plain, made):
    """The plain model in fp32, with the values of the quantized weights."""
    twin = copy.deepcopy(plain).float()
    for path, layer in layers_of(made).items():
        module, weight = twin.get_submodule(path), layer.weights.to(torch.float32).cpu()
        module.weight.data = weight if type(module) is torch.nn.Linear else weight.t().contiguous()
    return twin


def assert_fused_like(twin, made, batch=1):
    ids = tokens(batch, 8)
    logits(made, ids[:, :6])
    with fused_steps(exactly=3, prompts=1):
        got = logits(made, ids)
    assert_close(got, logits(twin, ids), made.dtype)


@pytest.mark.parametrize("family", FAMILIES)
@each_width
def test_each_family(family, bits):
    plain = plain_model(family).half()
    made = quantized(plain, bits)
    is_tied = plain.lm_head.weight is plain.get_input_embeddings().weight
    linears = [path for path, module in plain.named_modules() if type(module).__name__ in ("Linear", "Conv1D")]
    assert list(layers_of(made)) == linears[: -1 if is_tied else None] and made.dtype == FP16
    twin = dequantized(plain, made)
    for path, layer in layers_of(made).items():
        weight = plain.get_submodule(path).weight.float()
        # A step is about 2.8 deviations over 128, or 2.3 over 8, and rounding errs by a step over the root of 12.
        assert (twin.get_submodule(path).weight - weight).norm() < {4: 0.11, 8: 0.0075}[bits] * weight.norm()
        assert layer.weights.nbytes * 8 <= (bits + 0.5) * weight.numel()
    for batch in (1, 3):
        assert_fused_like(twin, made, batch)


@pytest.mark.parametrize("inject", [False, True])
@pytest.mark.parametrize(("options", "bits"), [({}, 8), ({"quant": {"weight": {"num_bits": 4}}}, 4)])
def test_init_inference(inject, options, bits):
    plain = plain_model("llama")
    engine = engine_of(plain, torch.int8, replace_with_kernel_inject=inject, **options)
    assert {layer.bits for layer in layers_of(engine).values()} == {bits} and engine.module.dtype == BF16
    assert {buffer.dtype for name, buffer in engine.named_buffers() if "inv_freq" in name} == {torch.float32}
    assert_fused_like(dequantized(plain, engine.module), engine.module)
    with fused_steps(at_least=4):
        generate(engine, tokens(1, 4), 6)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_from_a_checkpoint(family, tmp_path):
    plain = plain_model(family)
    torch.save(plain.state_dict(), tmp_path / "weights.bin")
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(plain.config).eval()
    files = {"type": "ds_model", "checkpoints": [str(tmp_path / "weights.bin")], "version": 1.0}
    made, ids = deepspeed.init_inference(empty, dtype=torch.int8, checkpoint=files).module, tokens(1, 7)
    assert logits(made, ids).equal(logits(quantized(plain, 8), ids))


def test_a_large_batch_and_layers_that_stay_as_they_are(capfd):
    plain = model("llama", intermediate_size=136)
    made = quantized(plain)
    assert "2 linear layers stay as they are" in capfd.readouterr().err
    made.model.forward._snapshot.decoder.largest_gemv_batch = 4
    for batch in (1, 18):
        assert_fused_like(dequantized(plain, made), made, batch)


if since("4.52"):

    def test_our_loop_takes_the_quantized_head():
        from loops import counting, run

        plain, ids = plain_model("llama").half(), tokens(2, 5)
        made = quantized(plain, 8)
        with counting() as counts:
            got = run(made, ids).sequences
        assert counts == {"loops": 1, "native": 5}
        scores = dequantized(plain, made)(got[:, :-1]).logits[:, 4:]
        assert (scores.amax(-1) - scores.gather(2, got[:, 5:, None])[..., 0]).max() < 0.02


def test_calls_that_the_kernels_do_not_serve():
    plain, ids = plain_model("llama").half(), tokens(2, 6)
    made = quantized(plain)
    twin, embeddings, gradients = dequantized(plain, made), torch.randn(2, 6, 64), []
    with fused_steps(prompts=0):
        assert_close(call(made, ids, use_cache=False)[0], twin(ids)[0], FP16)
    for each in (made, twin):
        given = embeddings.to(each.device, each.dtype).requires_grad_()
        with torch.enable_grad():
            each(inputs_embeds=given).logits.float().square().sum().backward()
        gradients.append(given.grad)
    assert_close(*gradients, FP16)


def test_it_moves_copies_and_pickles():
    plain, ids = plain_model("llama"), tokens(1, 7)
    made, stream = quantized(plain), io.BytesIO()
    twin = dequantized(plain, made)
    torch.save(made, stream)
    other = quantized(plain_model("llama"))
    other.load_state_dict(made.state_dict())
    for each in (copy.deepcopy(made), torch.load(io.BytesIO(stream.getvalue()), weights_only=False), other):
        assert_fused_like(twin, each)
    assert_close(logits(made.cpu().float(), ids), logits(twin, ids))
    assert error(logits(made.cuda(), ids), logits(twin, ids)) < 1e-3
    assert_fused_like(twin, deepspeed.init_inference(made, dtype=FP16, replace_with_kernel_inject=True).module)


def test_gpt_2_saves_dequantized_weights(tmp_path, capfd):
    plain, ids = plain_model("gpt2").half(), tokens(1, 7)
    made = quantized(plain)
    made.save_pretrained(tmp_path)
    assert "saved with dequantized weights" in capfd.readouterr().err
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).float()
    assert_close(logits(loaded, ids), logits(dequantized(plain, made), ids), FP16)


def test_the_gpu_never_holds_the_plain_model():
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 24, "num_attention_heads": 4}
    plain, ids = model("llama", **sizes).half(), tokens(1, 6)
    size = sum(weight.nbytes for weight in plain.parameters())
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ds_rocm_compat.accelerate(plain, weights="int4")
    assert torch.cuda.max_memory_allocated() - before < 0.7 * size
    generate(plain, ids, 3), call(plain, ids, use_cache=False)
    assert torch.cuda.memory_allocated() - before < 0.29 * size


def hooked():
    made = plain_model("llama")
    made.model.layers[1].mlp.up_proj.register_forward_hook(lambda *given: None)
    return made


@pytest.mark.parametrize(
    ("make", "cause"), [(lambda: model("opt"), "none of these models"), (hooked, "not a plain linear layer")]
)
@pytest.mark.parametrize("way", ["accelerate", "init_inference"])
def test_other_models_raise_and_are_unharmed(make, cause, way):
    made = make()
    before = copy.deepcopy(made.state_dict())
    with pytest.raises(CompatError, match=f"cannot be quantized, because .*{cause}"):
        ds_rocm_compat.accelerate(made, "int8") if way == "accelerate" else deepspeed.init_inference(
            made, dtype=torch.int8
        )
    after = made.state_dict()
    assert route_of(made) == "untouched" and after.keys() == before.keys()
    assert all(after[name].equal(tensor) and after[name].dtype == tensor.dtype for name, tensor in before.items())


def test_settings_as_users_type_them(monkeypatch, capfd):
    for weights in (" INT4 ", torch.int8):
        made = plain_model("llama")
        ds_rocm_compat.accelerate(made, weights=weights)
        assert layers_of(made)
    with pytest.raises(ValueError, match='"int8" or "int4"'):
        ds_rocm_compat.accelerate(made, weights="int3")
    with pytest.raises(CompatError, match="4 or 8 bits"):
        engine_of(plain_model("llama"), torch.int8, quant={"weight": {"num_bits": 2}})
    monkeypatch.setattr(torch.version, "hip", None)
    ds_rocm_compat.accelerate(made := plain_model("llama"), weights="int4")
    assert not layers_of(made) and "nothing in LlamaForCausalLM was quantized" in capfd.readouterr().err


def test_kernels_that_go_wrong_are_not_used(monkeypatch, capfd):
    plain, ids = plain_model("llama").half(), tokens(1, 8)
    made, integers = quantized(plain), quantized_linear.Packer._integers

    def with_one_group(*given):
        packed = integers(*given)
        packed.group_bits = 31
        return packed

    monkeypatch.setattr(quantized_linear.Packer, "_integers", with_one_group)
    monkeypatch.setattr(quantized_linear, "_verdicts", {})
    with fused_steps(exactly=0, prompts=0):
        assert_close(logits(copy.deepcopy(made), ids), logits(dequantized(plain, made), ids), FP16)
    said = capfd.readouterr().err
    assert (
        "the kernels computed the keys of layer 0 wrongly" in said
        and said.count("a quantized layer runs on torch") == 1
    )
