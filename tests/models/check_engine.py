"""The inference-v2 engine against transformers."""

import copy
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from deepspeed.inference.v2 import model_implementations
from deepspeed.inference.v2.inference_parameter import InferenceParameter
from deepspeed.inference.v2.model_implementations.inference_policy_base import POLICIES
from deepspeed.inference.v2.scheduling_utils import SchedulingError
from deepspeed.ops.op_builder import RaggedOpsBuilder
from engines import AVAILABLE, FAMILIES, GROUPED, built, engine_of, plain_model, worst_error, write_checkpoint
from safetensors.torch import save_file
from tiny_models import TOLERANCE, error, model, since, tokens

from ds_rocm_compat.messages import CompatError
from ds_rocm_compat.serving.linear import to_fp6
from ds_rocm_compat.verify.cases.fp6 import VALUES
from ds_rocm_compat.verify.cases.paged import attended
from ds_rocm_compat.verify.cases.ragged import Batch
from ds_rocm_compat.verify.trial import Trial

FP16 = TOLERANCE[torch.float16]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", AVAILABLE)
def test_each_family(name, dtype, tmp_path):
    engine = engine_of(plain := plain_model(name), tmp_path, dtype)
    assert worst_error(engine, plain) < TOLERANCE[dtype]
    assert engine.put([5], [tokens(1)]).dtype == dtype


def test_every_family_of_this_release_is_checked():
    checked = {f"{policy}Policy" for policy, _, _ in FAMILIES.values()} | {"QwenPolicy", "Exaone4_5Policy"}
    assert set(POLICIES) <= checked


def test_qwen_1(tmp_path):
    """Its own code is not in transformers. It is Qwen2 under other names."""
    config_class = type("QwenConfig", (transformers.PretrainedConfig,), {"model_type": "qwen"})
    transformers.AutoConfig.register("qwen", config_class)
    plain = plain_model("qwen2", num_key_value_heads=4, tie_word_embeddings=False)
    names = {"model.layers": "transformer.h", "model.embed_tokens": "transformer.wte", "model.norm": "transformer.ln_f"}
    names |= {"self_attn.q_proj": "attn.c_attn", "self_attn.o_proj": "attn.c_proj", "down_proj": "c_proj"}
    names |= {"up_proj": "w1", "gate_proj": "w2", "input_layernorm": "ln_1", "post_attention_layernorm": "ln_2"}
    state, weights = plain.state_dict(), {}
    for name in (name for name in state if not re.search("[kv]_proj", name)):
        parts = dict.fromkeys(name.replace("q_proj", f"{part}_proj") for part in "qkv")
        weights[re.sub("|".join(names), lambda found: names[found[0]], name)] = torch.cat(
            [state[part] for part in parts]
        )
    config = {
        "model_type": "qwen",
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "vocab_size": 96,
    }
    config |= {"intermediate_size": 320, "kv_channels": 16, "layer_norm_epsilon": 0.01, "rotary_emb_base": 10000}
    write_checkpoint(tmp_path, {**config, "max_position_embeddings": 512, "fp16": True, "bf16": False}, weights)
    assert worst_error(built(tmp_path), plain) < FP16


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}

if hasattr(model_implementations, "Exaone4_5Policy") and "exaone4_5" in transformers.CONFIG_MAPPING:

    def test_exaone_4_5(tmp_path):
        """Its language model is EXAONE 4's, beside a vision model that the engine leaves out."""
        plain = plain_model("exaone4", sliding_window=128, rope_scaling=dict(LLAMA3))
        weights = {name.replace("model.", "model.language_model."): value for name, value in plain.state_dict().items()}
        text = {**plain.config.to_dict(), "dtype": "float16"}
        write_checkpoint(tmp_path, {"model_type": "exaone4_5", "text_config": text, "dtype": "float16"}, weights)
        assert worst_error(built(tmp_path), plain) < FP16


LONGROPE = {"type": "longrope", "short_factor": [1.0, 2.0, 3.0, 4.0], "long_factor": [9.0] * 4}
PHI4 = {"partial_rotary_factor": 0.5, "rope_scaling": LONGROPE, "original_max_position_embeddings": 128}
# Those that DeepSpeed drops or refuses, and the release of transformers that first has each.
SETTINGS = [
    ("mistral", {"sliding_window": 20}, "4.40"),
    ("mixtral", {"sliding_window": 20}, "4.40"),
    ("phi3", {"sliding_window": 20}, "4.52"),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}, "4.53"),
    ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}, "4.40"),
    ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}, "4.40"),
    ("llama", {"rope_scaling": LLAMA3}, "4.43"),
    ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "4.52"),
    ("phi3", PHI4, "4.52"),
    ("llama", {"tie_word_embeddings": True, "vocab_size": 99, "hidden_act": "gelu"}, "4.40"),
    ("llama", {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}, "4.40"),
    ("opt", {"activation_function": "gelu"}, "4.40"),
    ("falcon", {"ffn_hidden_size": 96}, "4.52"),
]


@pytest.mark.parametrize(
    ("name", "settings"), [row[:2] for row in SETTINGS if row[0] in AVAILABLE and since(row[2])], ids=str
)
def test_settings_are_heeded(name, settings, tmp_path):
    engine = engine_of(plain := plain_model(name, **settings), tmp_path)
    if "sliding_window" in settings and not since("4.41"):
        plain.config.sliding_window -= (
            1  # its mask lets one key more through than its flash attention, or later releases
        )
    assert worst_error(engine, plain) < FP16


REFUSED = [
    ("llama", {"attention_bias": True}),
    ("llama", {"hidden_act": "tanh"}),
    ("llama", {"intermediate_size": 100}),
    ("mistral", {"head_dim": 32}),
    ("falcon", {"alibi": True}),
    ("falcon", {"multi_query": False}),
    ("opt", {"tie_word_embeddings": False}),
    ("phi", {"qk_layernorm": True}),
]


@pytest.mark.parametrize(("name", "settings"), REFUSED, ids=str)
def test_other_settings_are_refused(name, settings, tmp_path):
    ((setting, value),) = settings.items()
    with pytest.raises(CompatError, match=f"{setting}={value}|activation {value}"):
        engine_of(plain_model(name, **settings), tmp_path)


def test_a_tied_head_in_a_checkpoint_of_several_files(tmp_path):
    engine = engine_of(plain := plain_model("qwen2"), tmp_path, shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2 and worst_error(engine, plain) < FP16


def converse(engine, plain, ids, uid):
    got = [engine.put(uid(), [ids[at : at + 2]])[0] for at in range(0, len(ids), 2)]
    return error(torch.stack(got), plain(ids[None]).logits[0, 1::2].detach())


def test_threads_take_turns(tmp_path):
    engine, texts = engine_of(plain := plain_model("llama"), tmp_path), tokens(3, 14)
    with ThreadPoolExecutor(3) as pool:
        assert max(pool.map(lambda user: converse(engine, plain, texts[user], lambda: [user]), range(3))) < FP16


def test_uids_in_a_tensor(tmp_path):
    engine = engine_of(plain := plain_model("llama"), tmp_path, blocks=5)
    assert converse(engine, plain, tokens(6), lambda: torch.tensor([7])) < FP16
    assert engine.query(torch.tensor(7), 10, 1) == (10, 0)
    engine.flush(torch.tensor(7))
    assert engine.free_blocks == [5]


@pytest.mark.parametrize(("blocks", "longest", "granted"), [(2, 999, 98), (24, 200, 170), (24, 999, 256)])
def test_query_grants_what_can_be_scheduled(blocks, longest, granted, tmp_path):
    engine = engine_of(plain_model("llama", max_position_embeddings=longest), tmp_path, blocks=blocks)
    engine.put([0], [tokens(30)])
    assert engine.query(0, 900, 99)[0] == granted
    assert [engine.can_schedule([0], [count]).name == "Success" for count in (granted, granted + 1)] == [True, False]


def save_weights(plain, folder, **more):
    weights = {name: weight.half() for name, weight in (plain.state_dict() | more).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def beside_a_stale_index(plain, folder):
    plain_model("llama").half().save_pretrained(folder, max_shard_size="40KB")
    save_weights(plain, folder)


def beside_a_stray_file(plain, folder):
    plain.config.save_pretrained(folder)
    torch.save(copy.deepcopy(plain).half().state_dict(), folder / "pytorch_model.bin")
    save_file({"other": torch.ones(1)}, folder / "adapter_model.safetensors")


def with_a_value_head(plain, folder):
    copy.deepcopy(plain).half().save_pretrained(folder)
    save_weights(plain, folder, **{"v_head.summary.weight": torch.ones(1, 64)})


@pytest.mark.parametrize("write", [beside_a_stale_index, beside_a_stray_file, with_a_value_head])
def test_a_folder_is_read_as_transformers_reads_it(write, tmp_path):
    write(plain := plain_model("llama"), tmp_path)  # the second names no dtype
    assert worst_error(built(tmp_path), plain) < FP16


def test_a_block_weight_with_no_place_raises(tmp_path):
    (plain := plain_model("llama")).config.save_pretrained(tmp_path)
    save_weights(plain, tmp_path, **{"model.layers.0.mlp.up_proj.bias": torch.ones(160)})
    with pytest.raises(CompatError, match="up_proj.bias"):
        built(tmp_path)


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_fp32_is_served_in_bf16(name, tmp_path, capfd):
    engine = engine_of(plain := plain_model(name), tmp_path, torch.float32)
    assert worst_error(engine, plain) < TOLERANCE[torch.bfloat16]
    assert "checkpoint of float32 in bfloat16" in capfd.readouterr().err
    assert engine.put([5], [tokens(1)]).dtype == torch.bfloat16


def test_a_long_prompt_with_room_for_one_text(tmp_path):
    """DeepSpeed has room for as many atoms as texts, and this would take 12."""
    engine = engine_of(plain := plain_model("llama"), tmp_path, max_ragged_batch_size=1500, max_ragged_sequence_count=1)
    assert worst_error(engine, plain, [{0: 1500}, {0: 1}]) < FP16


def test_a_batch_that_is_refused_changes_nothing(tmp_path):
    plain = plain_model("opt", max_position_embeddings=200)
    engine, first = engine_of(plain, tmp_path, blocks=5), tokens(100)
    kept = engine.put([9], [first])
    before = kept.clone()
    for uids, texts, complaint in (
        ([9], [tokens(101)], "SequenceTokenLimit"),
        ([1, 2], [tokens(129), tokens(1)], "KVCacheLimit"),
        ([1, 2, 3, 4, 5], [tokens(1)] * 5, "BatchSequenceLimit"),
        ([9, 1], [tokens(28), tokens(229)], "Limit"),
        ([9, 9], [tokens(1)] * 2, "uids that differ"),
        ([9], [tokens(0)], "at least one"),
        ([9], [torch.tensor([3, 96])], "96 is outside the vocabulary"),
        ([9], [torch.tensor([-1])], "-1 is outside the vocabulary"),
    ):
        with pytest.raises((SchedulingError, CompatError), match=complaint):
            engine.put(uids, texts, do_checks=False)
    logits = engine.put([9, 1], [torch.tensor([7]).cuda(), tokens(192)])[0].float().cpu()
    wanted = plain(torch.cat([first, torch.tensor([7])])[None]).logits[0, -1]
    assert (logits - wanted).abs().max() < FP16 * wanted.abs().max() and kept.equal(before)


def test_the_cache_takes_the_memory_that_is_free(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (10**9 + 5 * 2 * 64 * 2 * 2 * 16 * 2, 4 << 30))
    assert engine_of(plain_model("llama"), tmp_path, blocks=None).free_blocks == [5]


def test_fp6_rounds_to_the_nearest_value():
    weight = torch.cat([torch.randn(40, 64) * torch.logspace(-7, 2, 40)[:, None], torch.zeros(1, 64)])
    values, scales = (part.cpu().double() for part in to_fp6(weight))
    nearest = (weight[..., None] / scales[..., None] - VALUES).abs().amin(-1)
    assert torch.isin(values, VALUES.double()).all() and ((weight / scales - values).abs() <= nearest + 1e-5).all()


def dequantised(plain):
    for name, weight in plain.named_parameters():
        if weight.dim() == 2 and ".layers." in name and not re.search(r"\.experts\.|gate\.weight", name):
            values, scales = to_fp6(weight)
            weight.data = (values.float() * scales).cpu()
    return plain


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [name for name in ("llama", "opt", "qwen2_moe") if name in AVAILABLE])
def test_fp6_equals_the_dequantised_model(name, dtype, tmp_path):
    plain = plain_model(name)
    engine, whole = engine_of(plain, tmp_path, dtype, fp6=True), built(tmp_path)
    assert worst_error(engine, dequantised(plain)) < TOLERANCE[dtype]
    sizes = [len(each.model().flattened_params) for each in (engine, whole)]
    assert sizes[0] < sizes[1] * (0.6 if name == "llama" else 0.9)


@pytest.mark.parametrize("fp6", [False, True])
def test_a_serialised_engine_loads_again(fp6, tmp_path):
    plain = model("llama", **GROUPED)
    (tmp_path / "saved").mkdir()
    engine_of(plain, tmp_path, fp6=fp6).serialize(tmp_path / "saved")
    assert worst_error(built(tmp_path / "saved", fp6=fp6), dequantised(plain) if fp6 else plain) < FP16


def test_fp6_in_nvidias_packing_is_refused(tmp_path):
    engine = engine_of(plain_model("llama"), tmp_path, fp6=True)
    ours = (layer := engine.model()._transformer[0]).qkv_w
    layer.qkv_w = InferenceParameter.initialize(
        ours.as_subclass(torch.Tensor).clone(), weights_4bit=ours.words, scales=ours.scales
    )
    with pytest.raises(CompatError, match="our packing"):
        engine.put([0], [tokens(3)])


if os.environ.get("WITH_LARGE_CACHE"):

    def test_keys_beyond_32_bits():
        t = Trial(RaggedOpsBuilder().load(), "", "fp16", 0)
        batch = Batch(t, [(0, 40), (0, 2)], 64, first_block=2**31 // (64 * 2 * 64))
        cache = torch.empty(batch.block_count, 64, 2, 1, 64, dtype=torch.float16, device="cuda")
        qkv, output = t.random(batch.tokens, 3, 64), t.unwritten(batch.tokens, 64)
        t.call(cache, *t.gpu(qkv).unbind(1), *batch.arguments, function="linear_kv_copy")
        t.call(
            output, t.gpu(qkv)[:, 0], *cache.unbind(2), batch.atoms(t, 64), 0.125, True, function="flash_attn_by_atoms"
        )
        for rows in map(batch.rows, range(2)):
            t.expect(t.gpu(output)[rows], attended(qkv[rows, :1], qkv[rows, 1:, None]), 2)
