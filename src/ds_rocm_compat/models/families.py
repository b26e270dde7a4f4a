"""The families of the fused route: where each keeps the parts of a layer."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Family:
    """Paths start at the body, and from `attention` on at a block."""

    prefix: str  # of its classes' names
    output: str  # the class of the body's result
    blocks: str
    embedding: str
    final_norm: str
    attention: str
    norms: tuple[str, str]  # before the attention, and before the MLP
    products: tuple[tuple[str, ...], ...]  # QKV, projection, up and down. Two parts make `up` gated
    activation: str
    head_norms: tuple[str, ...] = ()  # of the queries and of the keys
    position_embedding: str = ""  # without one, positions are rotary
    embedding_dropout: str = ""


_LLAMA = Family(
    prefix="Llama",
    output="BaseModelOutputWithPast",
    blocks="layers",
    embedding="embed_tokens",
    final_norm="norm",
    attention="self_attn",
    norms=("input_layernorm", "post_attention_layernorm"),
    products=(
        ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        ("self_attn.o_proj",),
        ("mlp.gate_proj", "mlp.up_proj"),
        ("mlp.down_proj",),
    ),
    activation="mlp.act_fn",
)

# By transformers' model type.
FAMILIES = {
    "gpt2": Family(
        prefix="GPT2",
        output="BaseModelOutputWithPastAndCrossAttentions",
        blocks="h",
        embedding="wte",
        final_norm="ln_f",
        attention="attn",
        norms=("ln_1", "ln_2"),
        products=(("attn.c_attn",), ("attn.c_proj",), ("mlp.c_fc",), ("mlp.c_proj",)),
        activation="mlp.act",
        position_embedding="wpe",
        embedding_dropout="drop",
    ),
    "llama": _LLAMA,
    "mistral": replace(_LLAMA, prefix="Mistral"),
    "qwen2": replace(_LLAMA, prefix="Qwen2"),
    "qwen3": replace(_LLAMA, prefix="Qwen3", head_norms=("self_attn.q_norm", "self_attn.k_norm")),
}
_BY_BODY = {
    (f"transformers.models.{name}.modeling_{name}", f"{family.prefix}Model"): family
    for name, family in FAMILIES.items()
}


def family_of(module: object) -> Family | None:
    """None unless this is the body of a family that we know. A subclass may compute anything."""
    return _BY_BODY.get((type(module).__module__, type(module).__name__))
