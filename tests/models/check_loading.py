"""Models as users load them. `init_inference` converts and moves only what transformers itself would."""

import copy
import json
import pickle

import deepspeed
import pytest
import safetensors.torch
import torch
import transformers
from tiny_models import assert_close, fused_steps, generate, logits, model, route_of, since, tokens

from ds_rocm_compat.messages import CompatError

NO_HUB_KERNELS = {"use_kernels": False} if since("5.27") else {}  # which the machine may not be able to fetch
KERNELS = pytest.mark.parametrize("kernels", [True, False], ids=["kernels", "no-kernels"])


def start(made, dtype=torch.float32, kernels=True, **options):
    return deepspeed.init_inference(made, dtype=dtype, replace_with_kernel_inject=kernels, **options)


def loaded(plain, folder, **options):
    plain.save_pretrained(folder)
    return type(plain).from_pretrained(folder, **{**NO_HUB_KERNELS, **options})


def files_in(folder):
    return {"type": "ds_model", "checkpoints": [str(folder / "model.safetensors")], "version": 1.0}


def dtypes_of(made):
    return {name: tensor.dtype for name, tensor in made.state_dict().items()}


@pytest.mark.parametrize("source", ["fp16", "fp32", "checkpoint"])
@KERNELS
def test_what_would_overflow_fp16_stays_in_fp32(kernels, source, tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=64, d_ff=128, d_kv=16, num_layers=2, num_heads=4)
    plain, ids, options = transformers.T5EncoderModel(config).eval(), tokens(2, 9), {}
    for name, weight in plain.named_parameters():
        weight.data = weight.half().float() * (2**19 if ".wo." in name else 1)
    given = theirs = loaded(plain, tmp_path, torch_dtype=torch.float16)
    wanted = dtypes_of(theirs)
    if source == "fp32":
        given = copy.deepcopy(plain)
    if source == "checkpoint":
        options["checkpoint"] = files_in(tmp_path)
        with torch.device("meta"):
            given = type(plain)(config).eval()
    fast = start(given, torch.float16, kernels, **options).module
    assert dtypes_of(fast) == wanted and set(wanted.values()) == {torch.float16, torch.float32}
    assert_close(fast(ids.cuda())[0], plain(ids)[0], torch.float16)


def test_flan_t5_in_fp16_gives_the_text_of_transformers():
    name = "google/flan-t5-small"
    ids = transformers.AutoTokenizer.from_pretrained(name)("Translate to German: Good morning.", return_tensors="pt")
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, torch_dtype=torch.float16, **NO_HUB_KERNELS)
    fast = start(copy.deepcopy(theirs), torch.float16).module
    assert dtypes_of(fast) == dtypes_of(theirs)
    assert generate(fast, ids.input_ids, 3).equal(generate(theirs.cuda(), ids.input_ids, 3))


if since("5"):

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
    def test_a_routers_bias_stays_in_fp32(dtype):
        sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "intermediate_size": 64}
        plain = model("glm4_moe", num_key_value_heads=2, head_dim=16, **sizes)
        bias = plain.model.layers[1].mlp.gate.e_score_correction_bias.copy_(10 + torch.arange(4) / 1000).clone()
        assert start(plain, dtype).module.model.layers[1].mlp.gate.e_score_correction_bias.cpu().equal(bias)


def write_in_fp8(folder):
    plain = model("qwen3", hidden_size=128, intermediate_size=128, head_dim=32, num_key_value_heads=4).bfloat16()
    plain.save_pretrained(folder)
    state = plain.state_dict()
    for name in [name for name in state if name.endswith("_proj.weight")]:
        scale = state[name].float().abs().max() / 448
        state[name], state[f"{name}_scale_inv"] = (state[name] / scale).to(torch.float8_e4m3fn), scale.view(1, 1)
    safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps({**plain.config.to_dict(), "quantization_config": method}))
    return plain


if since("5"):  # before that, it needs Triton to be loaded at all

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
    def test_a_quantized_model_keeps_its_weights(dtype, tmp_path, capfd):
        kind = type(write_in_fp8(tmp_path))
        given = kind.from_pretrained(tmp_path, device_map="cuda", torch_dtype=torch.bfloat16, **NO_HUB_KERNELS)
        before = copy.deepcopy(given.state_dict())
        after = start(given, dtype).module.state_dict()
        assert dtypes_of(given) == {name: value.dtype for name, value in before.items()}
        assert torch.float8_e4m3fn in dtypes_of(given).values() and "because it is quantized" in capfd.readouterr().err
        assert all(after[name].float().equal(before[name].float()) for name in before)


class InFp8(torch.nn.Linear):
    """As apps quantize a layer themselves, with nothing to tell transformers."""

    def forward(self, x):
        return x @ (self.weight.float() * self.scale).T


def test_a_model_that_the_app_quantized_runs():
    plain, ids = model("llama"), tokens(1, 7)
    layer = plain.model.layers[0].mlp.up_proj
    layer.__class__, layer.scale = InFp8, 2**-9
    layer.weight.data = (layer.weight * 2**9).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert_close(logits(start(copy.deepcopy(plain), torch.float16).module, ids), logits(plain, ids))


def test_quantized_files_are_refused_as_a_checkpoint(tmp_path):
    with pytest.raises(CompatError, match="is quantized"):
        start(write_in_fp8(tmp_path), torch.bfloat16, checkpoint=files_in(tmp_path))


PARTS = "model.embed_tokens model.layers.0 model.layers.1 model.norm model.rotary_emb lm_head".split()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    "moved", [{"model.embed_tokens": "cpu"}, {"model.layers.1": "disk"}, {"model.layers.1": 1, "lm_head": 1}], ids=str
)
@KERNELS
def test_a_dispatched_model_stays_where_it_is(kernels, moved, dtype, tmp_path):
    plain, ids = model("llama"), tokens(1, 7)
    given = loaded(plain, tmp_path, device_map=dict.fromkeys(PARTS, 0) | moved, offload_folder=tmp_path / "offload")
    places = [weight.device for weight in given.parameters()]
    got = start(given, dtype, kernels)(ids.cuda()).logits
    assert [weight.device for weight in given.parameters()] == places and got.dtype == dtype
    assert_close(got, plain(ids).logits, dtype)
    with pytest.raises(CompatError, match="own devices"):
        start(given, checkpoint=files_in(tmp_path))


def test_weights_that_are_set_survive_those_that_are_not():
    plain, ids = model("llama"), tokens(1, 7)
    given = copy.deepcopy(plain)
    given.model.embed_tokens.to("meta")
    fast = start(given).module
    fast.model.embed_tokens.load_state_dict(plain.model.embed_tokens.state_dict())
    assert_close(logits(fast, ids), logits(plain, ids))


def test_the_engine_stands_for_the_model_in_a_pipeline():
    pipe = transformers.pipeline("text-generation", "distilbert/distilgpt2", device=0, model_kwargs=NO_HUB_KERNELS)
    wanted = pipe("A kettle is", do_sample=False, max_new_tokens=3)
    pipe.model = start(pipe.model)
    assert pipe("A kettle is", do_sample=False, max_new_tokens=3) == wanted


def test_the_engines_attributes_are_the_models():
    engine = start(model("gpt2"))
    engine.generation_config = settings = transformers.GenerationConfig(max_new_tokens=2, pad_token_id=0)
    assert engine.module.generation_config is settings and engine.dtype == torch.float32
    assert pickle.loads(pickle.dumps(engine)).generate(tokens(1, 3).cuda()).shape == (1, 5)
    assert not hasattr(engine, "no_such_thing")


if since("5.27"):

    class Doubled(torch.nn.Module):
        """In place of the Hub's SiLU. It is wrong, so that it shows if it is used."""

        def forward(self, input):
            return 2 * input

    def test_the_hubs_kernels_make_way_for_ours(tmp_path, monkeypatch):
        import kernels

        def load(repository):
            if repository.layer_name != "Silu":
                raise FileNotFoundError(repository.layer_name)
            return Doubled

        monkeypatch.setattr(kernels.LayerRepository, "load", load)
        plain, ids = model("llama"), tokens(1, 9)
        given = loaded(plain, tmp_path, device_map="cuda", use_kernels=None)
        assert given.model.layers[0].mlp.act_fn(torch.ones(1).cuda()) == 2
        fast = start(given).module
        with fused_steps(at_least=3):
            assert_close(logits(fast, ids), logits(plain, ids))


@pytest.mark.parametrize("settings", [{"attention_bias": True}, {"num_hidden_layers": 3}], ids=str)
@KERNELS
def test_block_weights_with_no_place_raise(kernels, settings, tmp_path):
    model("llama", **settings).save_pretrained(tmp_path)
    with pytest.raises(CompatError, match=r"has model\.layers\..*no place"):
        start(model("llama"), kernels=kernels, checkpoint=files_in(tmp_path))


def test_a_spare_head_or_buffer_is_skipped_with_a_line(tmp_path, capfd):
    plain, ids = model("llama"), tokens(1, 7)
    spare = {"v_head.summary.weight": torch.ones(1, 64), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    safetensors.torch.save_file(plain.state_dict() | spare, tmp_path / "model.safetensors")
    fast = start(model("llama").model, checkpoint=files_in(tmp_path)).module
    assert_close(fast(ids.cuda())[0], plain.model(ids)[0])
    (line,) = (line for line in capfd.readouterr().err.splitlines() if "does not need" in line)
    assert all(name in line for name in (*spare, "lm_head.weight")) and route_of(fast) == "fused"
