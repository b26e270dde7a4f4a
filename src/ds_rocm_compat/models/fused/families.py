"""The families of the fused route. Each names the steps of a layer, and where their modules are."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Union

from ..hf.interface import release
from ..unsupported import require


@dataclass(frozen=True)
class LinearAt:
    paths: str  # of one module, or of several with the same input
    norm: str = ""  # before it
    activation: str = ""
    gated: bool = False  # by two modules, or by the two halves of one
    adds_to_residual: bool = False


@dataclass(frozen=True)
class AttentionAt:
    path: str
    query_norm: str = ""
    key_norm: str = ""


@dataclass(frozen=True)
class AddNormAt:
    path: str


StepAt = Union[LinearAt, AttentionAt, AddNormAt]


@dataclass(frozen=True)
class Family:
    """The steps' paths start at a block, and the others at the body."""

    title: str
    prefix: str  # of its classes' names
    steps: tuple[StepAt, ...]
    since: tuple[int, int] = (4, 31)  # the first release of transformers that we read it in
    body: str = "Model"
    causal_lm: str = "ForCausalLM"
    output: str = "BaseModelOutputWithPast"
    blocks: str = "layers"
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    position_embedding: str = ""  # without one, positions are rotary
    embedding_dropout: str = ""
    gain_offset: float = 0  # what its RMS norms add to their weights
    has_layer_types: bool = False  # which say where attention has a sliding window
    caps_logits: bool = False
    has_conv1d: bool = False  # for its linear layers

    @property
    def embeddings(self) -> tuple[str, str]:
        return self.embedding, self.position_embedding

    @property
    def attention(self) -> str:
        return next(step.path for step in self.steps if isinstance(step, AttentionAt))


_QKV = LinearAt("self_attn.q_proj self_attn.k_proj self_attn.v_proj", norm="input_layernorm")
_ATTENTION = AttentionAt("self_attn")
_QK_NORM_ATTENTION = AttentionAt("self_attn", "self_attn.q_norm", "self_attn.k_norm")
_OUT = LinearAt("self_attn.o_proj", adds_to_residual=True)
_UP = LinearAt("mlp.gate_proj mlp.up_proj", norm="post_attention_layernorm", activation="mlp.act_fn", gated=True)
_DOWN = LinearAt("mlp.down_proj", adds_to_residual=True)
_GEMMA_REST = (
    LinearAt(_OUT.paths),
    AddNormAt("post_attention_layernorm"),
    replace(_UP, norm="pre_feedforward_layernorm"),
    LinearAt(_DOWN.paths),
    AddNormAt("post_feedforward_layernorm"),
)
_GEMMA = Family(
    "Gemma 2",
    "Gemma2",
    (_QKV, _ATTENTION, *_GEMMA_REST),
    (4, 56),
    gain_offset=1,
    has_layer_types=True,
    caps_logits=True,
)

# By the name of their folder in transformers.
FAMILIES = {
    "gpt2": Family(
        "GPT-2",
        "GPT2",
        (
            LinearAt("attn.c_attn", norm="ln_1"),
            AttentionAt("attn"),
            LinearAt("attn.c_proj", adds_to_residual=True),
            LinearAt("mlp.c_fc", norm="ln_2", activation="mlp.act"),
            LinearAt("mlp.c_proj", adds_to_residual=True),
        ),
        causal_lm="LMHeadModel",
        output="BaseModelOutputWithPastAndCrossAttentions",
        blocks="h",
        embedding="wte",
        final_norm="ln_f",
        position_embedding="wpe",
        embedding_dropout="drop",
        has_conv1d=True,
    ),
    "llama": Family("Llama", "Llama", (_QKV, _ATTENTION, _OUT, _UP, _DOWN)),
    "mistral": Family("Mistral", "Mistral", (_QKV, _ATTENTION, _OUT, _UP, _DOWN)),
    "qwen2": Family("Qwen2", "Qwen2", (_QKV, _ATTENTION, _OUT, _UP, _DOWN)),
    "qwen3": Family("Qwen3", "Qwen3", (_QKV, _QK_NORM_ATTENTION, _OUT, _UP, _DOWN)),
    "phi3": Family(
        "Phi-3",
        "Phi3",
        (
            replace(_QKV, paths="self_attn.qkv_proj"),
            _ATTENTION,
            _OUT,
            replace(_UP, paths="mlp.gate_up_proj", activation="mlp.activation_fn"),
            _DOWN,
        ),
        since=(4, 49),
    ),
    "gemma2": _GEMMA,
    "gemma3": replace(
        _GEMMA, title="Gemma 3", prefix="Gemma3", body="TextModel", steps=(_QKV, _QK_NORM_ATTENTION, *_GEMMA_REST)
    ),
}
NO_KNOWN_FAMILY = "it holds none of these models from transformers: " + ", ".join(
    family.title for family in FAMILIES.values()
)
_BY_BODY = {
    (f"transformers.models.{name}.modeling_{name}", family.prefix + family.body): family
    for name, family in FAMILIES.items()
}


def family_of(module: object) -> Family | None:
    """None unless this is the body of a family that we know. A subclass may compute anything."""
    return _BY_BODY.get((type(module).__module__, type(module).__name__))


def is_readable(family: Family) -> bool:
    return release() >= family.since


def require_readable(family: Family) -> None:
    require(is_readable(family), "the kernels need transformers {}.{} or later for this family".format(*family.since))
