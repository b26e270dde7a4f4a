"""The families that may get DeepSpeed's layers, and the settings of theirs that DeepSpeed does not read."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any

from ..unsupported import require

# The numbers of `Activation` in csrc/shims/transformer_inference/rowwise.h. DeepSpeed's own GELU is the tanh one.
TANH_GELUS = dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), 1)
ACTIVATIONS = {**TANH_GELUS, "relu": 2, "gelu": 5}


@dataclass(frozen=True)
class LayerFamily:
    body: str
    blocks: str
    inner_width: str = ""  # the names of these two settings, if it has them
    activation: str = ""
    activations: dict[str, int] = field(default_factory=lambda: ACTIVATIONS)
    is_decoder: bool = True
    any_inner_width: bool = False


# By transformers' model type.
LAYER_FAMILIES = {
    "gpt2": LayerFamily("GPT2Model", "h", "n_inner", "activation_function"),
    "llama": LayerFamily("LlamaModel", "layers", "intermediate_size", "hidden_act", {"silu": 4}, any_inner_width=True),
    "opt": LayerFamily("OPTDecoder", "layers", "ffn_dim", "activation_function"),
    "gptj": LayerFamily("GPTJModel", "h", "n_inner", "activation_function", TANH_GELUS),
    "gpt_neo": LayerFamily("GPTNeoModel", "h", "intermediate_size", "activation_function"),
    "gpt_neox": LayerFamily("GPTNeoXModel", "layers", "intermediate_size", "hidden_act"),
    "bloom": LayerFamily("BloomModel", "h"),
    "bert": LayerFamily("BertModel", "encoder.layer", "intermediate_size", "hidden_act", is_decoder=False),
    "roberta": LayerFamily("RobertaModel", "encoder.layer", "intermediate_size", "hidden_act", is_decoder=False),
    "distilbert": LayerFamily("DistilBertModel", "transformer.layer", "hidden_dim", "activation", is_decoder=False),
}
_BY_BODY = {(f"transformers.models.{name}.modeling_{name}", row.body): row for name, row in LAYER_FAMILIES.items()}


def layer_family_of(module: object) -> LayerFamily | None:
    return _BY_BODY.get((type(module).__module__, type(module).__name__))


def blocks_of(family: LayerFamily, body: Any) -> list[Any]:
    return list(operator.attrgetter(family.blocks)(body))


def _rope(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}


def corrections(family: LayerFamily, config: Any) -> dict[str, Any]:
    """For the configuration of each of DeepSpeed's layers."""
    # BLOOM's mask comes as the body made it, and our layer gives the result the block's form.
    found: dict[str, Any] = {"invert_mask": False, "return_tuple": True, "return_single_tuple": False}
    if family.activation:
        found["mlp_act_func_type"] = family.activations[getattr(config, family.activation)]
    if not family.is_decoder:
        found["pre_layer_norm"] = False
    bases = _rope(config).get("rope_theta"), vars(config).get("rope_theta"), vars(config).get("rotary_emb_base")
    if base := next(filter(None, bases), None):
        found["rope_theta"] = float(base)
    return found


def require_known_settings(family: LayerFamily, config: Any, gpus: int) -> None:
    """Those that a short trial cannot show, or that DeepSpeed refuses with no word of the cause."""
    width, heads = config.hidden_size, config.num_attention_heads
    activation = getattr(config, family.activation, None)
    require(not activation or activation in family.activations, f"DeepSpeed's layers lack its activation, {activation}")
    require(_rope(config).get("rope_type", _rope(config).get("type")) in (None, "default"), "it has rope scaling")
    require((getattr(config, "num_key_value_heads", None) or heads) == heads, "it has grouped keys")
    require((getattr(config, "head_dim", None) or width // heads) * heads == width, "it has a head size of its own")
    inner = getattr(config, family.inner_width, None) or 4 * width
    require(family.any_inner_width or inner == 4 * width, "its MLP is not 4 times as wide as the model")
    require(not getattr(config, "add_cross_attention", False), "it has cross-attention")
    require(family.is_decoder or not getattr(config, "is_decoder", False), "it is set up as a decoder")
    require(heads % gpus == 0 and inner % gpus == 0, f"its {heads} heads and its MLP do not divide among {gpus} GPUs")
