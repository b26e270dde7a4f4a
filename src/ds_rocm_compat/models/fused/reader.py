"""Reads the blocks of a known family as steps for the kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..hf.interface import attention_implementation
from ..unsupported import require
from .families import AttentionAt, Family, LinearAt
from .quantized_linear import QuantizedLinear
from .shards import is_shard, is_summed
from .spec import Activation, AddNorm, Attention, Layer, Linear, Matrix, Norm, Step

ACTIVATIONS = {
    "ReLU": Activation.RELU,
    "GELUActivation": Activation.GELU,
    **dict.fromkeys(("SiLU", "SiLUActivation"), Activation.SILU),
    **dict.fromkeys(("NewGELUActivation", "FastGELUActivation", "PytorchGELUTanh", "GELUTanh"), Activation.GELU_TANH),
}


def part(block: nn.Module, path: str) -> Any:
    """As `get_submodule`, in a tenth of the time."""
    for name in path.split("."):
        block = block._modules[name]
    return block


def read_layers(family: Family, body: Any, windows: Sequence[int], ropes: Sequence[int]) -> list[Layer]:
    blocks = body._modules[family.blocks]
    return [read_layer(family, body.config, *each) for each in zip(blocks, windows, ropes)]


def read_layer(family: Family, config: Any, block: nn.Module, window: int = 0, rope: int = 0) -> Layer:
    def norm_at(path: str) -> Norm | None:
        return read_norm(family, part(block, path)) if path else None

    linears = {
        place: Linear(
            _matrices(block, step),
            norm_at(step.norm),
            ACTIVATIONS[type(part(block, step.activation)).__name__] if step.activation else Activation.NONE,
            step.gated,
            step.adds_to_residual,
            any(is_summed(part(block, path)) for path in step.paths.split()),
        )
        for place, step in enumerate(family.steps)
        if isinstance(step, LinearAt)
    }
    steps: list[Step] = []
    for place, step in enumerate(family.steps):
        if isinstance(step, LinearAt):
            steps.append(linears[place])
        elif isinstance(step, AttentionAt):
            module = part(block, step.path)
            size, queries, all_heads = module.head_dim, linears[place + 1].inputs, linears[place - 1].outputs
            attention = Attention(
                heads=queries // size,
                kv_heads=(all_heads - queries) // (2 * size),
                head_size=size,
                scale=_scale(module, config),
                window=window,
                query_norm=norm_at(step.query_norm),
                key_norm=norm_at(step.key_norm),
                rope=rope,
                soft_cap=_soft_cap(module, config),
            )
            steps.append(attention)
        else:
            steps.append(AddNorm(read_norm(family, part(block, step.path))))
    return steps


def parameter(module: nn.Module, name: str) -> Any:
    """One that the fingerprint watches."""
    tensor = getattr(module, name, None)
    is_plain = tensor is module._parameters.get(name) and type(tensor) in (nn.Parameter, Tensor, type(None))
    require(
        is_plain and (tensor is not None or name == "bias"),
        f"the {name} of a {type(module).__name__} is not a plain parameter",
    )
    return tensor


def read_matrix(module: Any) -> Matrix:
    if type(module) is QuantizedLinear:
        return Matrix(module.weights, parameter(module, "bias"))
    weight = parameter(module, "weight")
    require(weight.dim() == 2, "a weight is not a matrix")
    return Matrix(weight if type(module) is nn.Linear or is_shard(module) else weight.t(), parameter(module, "bias"))


def _matrices(block: nn.Module, step: LinearAt) -> list[Matrix]:
    matrices = [read_matrix(part(block, path)) for path in step.paths.split()]
    if not step.gated or len(matrices) > 1:
        return matrices
    weight, bias = matrices[0].weight, matrices[0].bias
    halves = slice(len(weight) // 2), slice(len(weight) // 2, None)
    return [Matrix(weight[half], None if bias is None else bias[half]) for half in halves]


def read_norm(family: Family, module: Any) -> Norm:
    gain = parameter(module, "weight")
    if type(module) is torch.nn.LayerNorm:
        return Norm(gain, parameter(module, "bias"), module.eps, centred=True)
    epsilon = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    return Norm(gain, None, epsilon, centred=False, gain_offset=family.gain_offset)


def _scale(attention: Any, config: Any) -> float:
    if hasattr(attention, "scaling"):
        return float(attention.scaling)
    scale: float = attention.head_dim**-0.5
    # Until it had `scaling`, GPT-2 applied these two in its eager attention alone.
    if attention_implementation(config) == "eager":
        scale = scale if getattr(attention, "scale_attn_weights", True) else 1
        scale /= attention.layer_idx + 1 if getattr(attention, "scale_attn_by_inverse_layer_idx", False) else 1
    return scale


def _soft_cap(attention: Any, config: Any) -> float:
    """transformers' SDPA has none, and Gemma 3 keeps the setting but never passes it on."""
    is_applied = type(attention).__name__ == "Gemma2Attention" and attention_implementation(config) != "sdpa"
    return float(attention.attn_logit_softcapping or 0) if is_applied else 0
