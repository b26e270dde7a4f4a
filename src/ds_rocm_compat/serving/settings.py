"""Reads what decides a model's results from its configuration. DeepSpeed's models drop much of it."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Any

import torch

from ..messages import CompatError

# The numbers of `Activation` in csrc/shims/activations.h: plain, and gated.
IDENTITY = 6
_TANH_GELUS = dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), (0, 3))
ACTIVATIONS = {**_TANH_GELUS, "relu": (1, 4), "silu": (2, 5), "swish": (2, 5), "gelu": (7, 8)}


@dataclass(frozen=True)
class Family:
    needs: dict[str, object] = field(default_factory=dict)  # settings for which DeepSpeed's model has one value
    is_gated: bool = True
    rotates: bool = True
    rotates_part: bool = False  # whether it heeds `partial_rotary_factor`
    slides: bool = False  # whether it heeds `sliding_window`
    global_layers_rotate: bool = True  # in a model that has sliding ones


_OPT_NEEDS = ("enable_bias", "layer_norm_elementwise_affine", "tie_word_embeddings")
_EXAONE = Family(slides=True, global_layers_rotate=False)
# By the package of DeepSpeed's model.
FAMILIES = {
    "llama_v2": Family({"attention_bias": False, "mlp_bias": False}),
    "mistral": Family(slides=True),
    "mixtral": Family(slides=True),
    "phi3": Family(rotates_part=True, slides=True),
    "qwen": Family({"no_bias": True, "rotary_pct": 1, "scale_attn_weights": True}),
    "qwen_v2": Family(slides=True),
    "qwen_v2_moe": Family({"decoder_sparse_step": 1, "mlp_only_layers": [], "qkv_bias": True}, slides=True),
    "exaone4": _EXAONE,
    "exaone4_5": _EXAONE,
    "phi": Family({"qk_layernorm": False}, is_gated=False, rotates_part=True),
    "falcon": Family({"alibi": False, "bias": False, "parallel_attn": True}, is_gated=False),
    "opt": Family(
        {**dict.fromkeys(_OPT_NEEDS, True), "_remove_final_layer_norm": False}, is_gated=False, rotates=False
    ),
}


@dataclass(frozen=True)
class Settings:
    epsilon: float
    activation: int
    is_gated: bool
    frequencies: list[Any]  # by layer: rotary embedding's, or None
    rotary_scale: float
    windows: list[int]  # by layer: the keys that a token sees, its own among them; 0 for all
    longest_text: int


def refuse(what: str) -> CompatError:
    return CompatError(f"The inference-v2 engine cannot serve {what}. Use deepspeed.init_inference for this model.")


def first_of(config: Any, *names: str) -> Any:
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)


def read(family: Family, config: Any, gpus: int) -> Settings:
    _require_known_shape(family, config, gpus)
    activation = first_of(config, "hidden_act", "activation_function", "activation") or "silu"
    if activation not in ACTIVATIONS:
        raise refuse(f"the activation {activation}")
    windows, longest_in_window = _windows(family, config)
    frequencies, scale, longest_rotated = _rotary(family, config) if family.rotates else (None, 1.0, None)
    all_rotate = family.global_layers_rotate or not first_of(config, "sliding_window")
    # Past `seq_length`, Qwen 1 scales its angles and its scores.
    limits = (
        first_of(config, "max_position_embeddings"),
        first_of(config, "seq_length"),
        longest_in_window,
        longest_rotated,
    )
    return Settings(
        epsilon=first_of(config, "rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps") or 1e-5,
        activation=ACTIVATIONS[activation][family.is_gated],
        is_gated=family.is_gated,
        frequencies=[frequencies if window or all_rotate else None for window in windows],
        rotary_scale=scale,
        windows=windows,
        longest_text=min(filter(None, limits), default=sys.maxsize),
    )


def _require_known_shape(family: Family, config: Any, gpus: int) -> None:
    width = config.hidden_size
    needs = {**family.needs, "quantization_config": None, "word_embed_proj_dim": width}
    needs |= {"head_dim": width / config.num_attention_heads, "kv_channels": width / config.num_attention_heads}
    if hasattr(config, "new_decoder_architecture"):  # Falcon's other forms order their weights in other ways
        needs |= {"num_ln_in_parallel_attn": 2} if config.new_decoder_architecture else {"multi_query": True}
    for name, needed in needs.items():
        if (value := getattr(config, name, None)) not in (None, needed):
            raise refuse(f"a model with {name}={str(value)[:60]}")
    for name in ("intermediate_size", "ffn_dim", "moe_intermediate_size"):
        if (value := first_of(config, name) or 0) % 32:
            raise refuse(f"a model with {name}={value}, which is no multiple of 32")
    if config.vocab_size % gpus:
        raise refuse(f"a vocabulary of {config.vocab_size} on {gpus} GPUs")


def _windows(family: Family, config: Any) -> tuple[list[int], int | None]:
    """And the longest text, where releases of transformers disagree on which layers slide."""
    window, layers = family.slides and first_of(config, "sliding_window"), config.num_hidden_layers
    if not window or getattr(config, "use_sliding_window", True) is False:
        return [0] * layers, None
    if kinds := config.model_type not in ("mistral", "mixtral", "phi3") and first_of(config, "layer_types"):
        return [window * (kind == "sliding_attention") for kind in kinds], None
    return [window] * layers, window if hasattr(config, "use_sliding_window") else None


def _rotary(family: Family, config: Any) -> tuple[Any, float, int | None]:
    """The frequencies, the factor of the cosines and sines, and the longest text for which they hold."""
    rope = first_of(config, "rope_parameters", "rope_scaling") or {}
    if any(isinstance(value, dict) for value in rope.values()):
        raise refuse("rotary settings that differ by layer")
    kind = rope.get("rope_type") or rope.get("type") or "default"
    # Dynamic scaling begins past the longest text that the engine takes.
    if kind in ("default", "dynamic", "linear"):
        share = rope.get("partial_rotary_factor") or first_of(config, "partial_rotary_factor") or 1
        size = int(config.hidden_size // config.num_attention_heads * (share if family.rotates_part else 1))
        theta = rope.get("rope_theta") or first_of(config, "rope_theta", "rotary_emb_base") or 10000.0
        frequencies = 1 / theta ** (torch.arange(0, size, 2, device="cpu").float() / size)
        return (frequencies / (rope["factor"] if kind == "linear" else 1)).cuda(), 1.0, None
    try:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        compute = {name: ROPE_INIT_FUNCTIONS[name] for name in ("llama3", "yarn", "longrope")}[kind]
    except (ImportError, KeyError):
        raise refuse(f"{kind} rope scaling with this release of transformers") from None
    short = rope.get("original_max_position_embeddings") or first_of(config, "original_max_position_embeddings")
    # Past `short`, longrope turns every earlier key anew.
    longest = short if kind == "longrope" else None
    frequencies, scale = compute(config, seq_len=longest, device=torch.device("cpu"))
    return frequencies.float().cuda(), float(scale), longest
