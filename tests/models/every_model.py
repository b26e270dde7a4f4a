"""every_model.py FOLDER RANK RANKS [TYPE...]: takes each of transformers' causal LMs, shrunk, through init_inference.

It prints an outcome for each. Only "wrong" and "raised" are faults.
"""

import contextlib
import copy
import io
import json
import sys
import tempfile
import warnings
from pathlib import Path

import deepspeed
import host_group
import torch
import transformers
from tiny_models import error, route_of
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ds_rocm_compat.messages import CompatError

MOST_WEIGHTS = 30_000_000
SIZES = {
    "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab": 128,
    "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width": 128,
    "attention_hidden_size input_embedding_size output_embedding_size": 128,
    "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads": 4,
    "num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads": 4,
    "num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads": 2,
    "head_dim d_head d_kv kv_channels global_head_dim attention_head_dim swa_head_dim v_head_dim": 32,
    "intermediate_size ffn_dim n_inner d_ff d_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size": 512,
    "intermediate_size_mlp prefix_dense_intermediate_size dense_intermediate_size": 512,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size": 128,
    "num_local_experts num_experts n_routed_experts moe_num_experts zero_expert_num": 4,
    "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts": 2,
    "n_group num_expert_group topk_group n_groups mamba_n_groups first_k_dense_replace": 1,
    "linear_head_dim linear_key_head_dim linear_value_head_dim": 16,
    "q_lora_rank kv_lora_rank": 32,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size": 16,
    "mamba_n_heads mamba_num_heads n_mamba_heads": 8,
    "mamba_d_head mamba_head_dim": 32,
    "mamba_d_ssm": 256,
    "chunk_size mamba_chunk_size": 8,
    "num_kv_shared_layers pad_token_id": 0,
    "bos_token_id decoder_start_token_id": 1,
    "eos_token_id": 2,
}
SIZES = {name: size for names, size in SIZES.items() for name in names.split()}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers".split()
# Some default configurations leave these out, and cannot be built without them.
ALWAYS_SET = "eos_token_id head_dim num_experts_per_tok n_routed_experts num_key_value_heads mamba_d_head".split()
SHALLOW = SIZES | dict.fromkeys(DEPTHS, 4)
# What else these need, to be built or to run at that size.
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "blenderbot": {"encoder_no_repeat_ngram_size": 0, "encoder_layers": 4, "decoder_layers": 4},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds": False, "is_decoder": True, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"attention_hidden_size": 256, "attention_head_dim": 64},
    "zamba2": {"attention_hidden_size": 256, "attention_head_dim": 64, "mamba_headdim": 32},
}


def shrunk(settings, sizes):
    """A configuration's dict, with its parts' dicts."""
    depth = next((settings[name] for name in DEPTHS if name in settings), None)
    small = {}
    for name, value in settings.items():
        if isinstance(value, dict) and "rope" not in str(name):
            value = shrunk(value, sizes)
        elif name in sizes and (type(value) is int or name in ALWAYS_SET):
            value = sizes[name] if name in ALWAYS_SET or name.endswith("_id") else min(value, sizes[name])
        elif isinstance(value, list) and len(value) == depth:
            if sizes is SHALLOW:
                value = (list(dict.fromkeys(value)) * 4)[:4] if isinstance(value[0], str) else value[:4]
            value = [min(each, sizes[name]) for each in value] if name in sizes else value
        small[name] = value
    if "kv_lora_rank" in small:  # latent attention has no grouped keys
        small |= {"num_key_value_heads": 4, "head_dim": 16, "qk_head_dim": 32}
    if "attention_types" in small and sizes is SHALLOW:  # GPT-Neo
        small |= {"attention_types": [[["global", "local"], 2]]}
    return small | ({"is_decoder": True} if "is_decoder" in small else {})


def small_model(kind, sizes):
    """And its logits."""
    config_class = transformers.CONFIG_MAPPING[kind]
    config = config_class.from_dict(shrunk(config_class().to_dict(), sizes) | SPECIAL.get(kind, {}))
    assert transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]  # imports it, which fails on the meta device
    with torch.device("meta"):
        assert transformers.AutoModelForCausalLM.from_config(config).num_parameters() < MOST_WEIGHTS, "it is too large"
    torch.manual_seed(0)
    made = transformers.AutoModelForCausalLM.from_config(config).float().eval()
    for name, weight in made.named_parameters():
        if weight.is_floating_point():
            scale = weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.1
            weight.copy_(torch.randn_like(weight) * scale + (weight.dim() == 1 and name.endswith("weight")))
    made.generation_config.disable_compile = True
    assert (wanted := logits(made)).isfinite().all(), "its logits are not finite"
    return made, wanted


def logits(made):
    """Of a prompt, and of each step of `generate`, which is made to take the same tokens."""
    ids = torch.randint(4, 100, (2, 8), generator=torch.Generator().manual_seed(1)).to(made.device)
    forced = {"prefix_allowed_tokens_fn": lambda _, text: [5 + len(text)], "do_sample": False, "num_beams": 1}
    forced |= {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    steps = made.generate(ids, attention_mask=torch.ones_like(ids), **forced).logits
    return torch.cat([each.float().cpu().flatten() for each in (made(ids).logits, *steps)])


def dtypes_differ(plain):
    """From those that transformers loads in fp16."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            plain.save_pretrained(folder)
            loaded = type(plain).from_pretrained(folder, torch_dtype=torch.float16)
        except Exception:
            return []
    ours = deepspeed.init_inference(copy.deepcopy(plain), dtype=torch.float16).module.state_dict()
    return [name for name, weight in loaded.named_parameters() if ours[name].dtype != weight.dtype]


def outcome(kind, ranks):
    for sizes in (SHALLOW, SIZES):  # some configurations name their layers by number
        try:
            plain, wanted = small_model(kind, sizes)
            break
        except Exception as fault:
            cause = repr(fault)
    else:
        return "no small model", cause
    try:
        assert error(logits(copy.deepcopy(plain).cuda()), wanted) < 1e-3
    except Exception as fault:
        return "not on the rig's device", repr(fault)
    options = {"dtype": torch.float32, "replace_with_kernel_inject": True, "tensor_parallel": {"tp_size": ranks}}
    try:
        with contextlib.redirect_stderr(said := io.StringIO()):
            fast = deepspeed.init_inference(copy.deepcopy(plain), **options).module
            found = error(logits(fast), wanted)
        if not found < 1e-3 or (names := dtypes_differ(plain) if ranks == 1 else []):
            return "wrong", f"error {found:.2g}" if not found < 1e-3 else f"the dtype of {names[:3]}"
    except CompatError as refusal:
        return "refused", str(refusal)
    except Exception as fault:
        return "raised", repr(fault)
    return route_of(fast), said.getvalue().strip().rpartition("\n")[2]


folder, rank, ranks = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
warnings.simplefilter("ignore")
transformers.logging.set_verbosity_error()
if ranks > 1:
    host_group.join(folder, rank)
report = {}
with torch.no_grad():
    for kind in sys.argv[4:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        report[kind] = outcome(kind, ranks)
        print(f"= {kind}: {report[kind][0]}: {report[kind][1][:300]}", flush=True)
print(json.dumps(report))
