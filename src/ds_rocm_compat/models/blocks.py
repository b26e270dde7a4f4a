"""Reads the blocks of a known family as layers for the kernels. Whatever is not listed here is unsupported."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .families import Family
from .stack import Activation, Layer, Linear, Matrix, Norm, Unsupported, require

ATTENTION_IMPLEMENTATIONS = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention")
ACTIVATIONS = {
    "ReLU": Activation.RELU,
    "GELUActivation": Activation.GELU,
    **dict.fromkeys(("SiLU", "SiLUActivation"), Activation.SILU),
    **dict.fromkeys(("NewGELUActivation", "FastGELUActivation", "PytorchGELUTanh", "GELUTanh"), Activation.GELU_TANH),
}
CONTAINERS = ("Block", "DecoderLayer", "Attention", "SdpaAttention", "FlashAttention2", "MLP")
FIXED_ROPES = ("default", "linear", "llama3", "yarn")
HUB_KERNELS = "kernels."  # where it is installed, transformers has it wrap the attention and the rotation
LIBRARIES = ("torch.nn.modules.", "transformers.")


def attention_implementation(config: Any) -> str:
    return getattr(config, "_attn_implementation", None) or "eager"


def part(block: nn.Module, path: str) -> Any:
    """As `get_submodule`, in a tenth of the time."""
    for name in path.split("."):
        block = block._modules[name]
    return block


def weight_of(module: nn.Module) -> Tensor:
    """As [outputs, inputs]."""
    weight = module._parameters["weight"]
    return weight if type(module) is nn.Linear else weight.t()


def read_layers(family: Family, body: Any, windows: Sequence[int]) -> list[Layer]:
    blocks, config = body._modules[family.blocks], body.config
    require(type(blocks) is nn.ModuleList and 0 < len(blocks) <= config.num_hidden_layers, "its blocks were changed")
    require(is_library_code(type(body).forward), "its forward has been replaced")
    implementation = attention_implementation(config)
    require(implementation in ATTENTION_IMPLEMENTATIONS, f"its attention is {implementation}")
    require(getattr(config, "is_causal", True), "it is not causal")
    return [_layer(family, config, block, index, windows[index]) for index, block in enumerate(blocks)]


def attends_plainly(family: Family, body: Any) -> bool:
    """Whether a prompt may go to torch's attention. The others may need less memory, and have rules of their own."""
    attentions = [part(block, family.attention) for block in body._modules[family.blocks]]
    is_causal = all(getattr(attention, "is_causal", True) for attention in attentions)
    return is_causal and attention_implementation(body.config) in ("eager", "sdpa")


def read_final_norm(family: Family, body: Any) -> Norm | None:
    module = body._modules.get(family.final_norm)
    if not _is_unchanged(module, ("LayerNorm", f"{family.prefix}RMSNorm")):
        return None
    try:
        return _norm(module)
    except Unsupported:
        return None


def has_fixed_frequencies(family: Family, body: Any) -> bool:
    """Whether each rotary angle is a position times `inv_freq`, whatever the length of the text."""
    module = body._modules.get("rotary_emb")
    return _is_unchanged(module, (f"{family.prefix}RotaryEmbedding",)) and vars(module).get("rope_type") in FIXED_ROPES


def _is_unchanged(module: Any, names: Sequence[str]) -> bool:
    return _is_one_of(module, names) and runs_its_own_code(module)


def _is_one_of(module: Any, names: Collection[str]) -> bool:
    return type(module).__name__ in names and type(module).__module__.startswith(LIBRARIES)


def _layer(family: Family, config: Any, block: nn.Module, index: int, window: int) -> Layer:
    _require_known_modules(family, block)
    attention = part(block, family.attention)
    require(getattr(attention, "layer_idx", None) in (None, index), "its blocks were reordered")
    qkv, projection, up, down = ([_matrix(part(block, path)) for path in paths] for paths in family.products)
    first_norm, second_norm, *head_norms = (_norm(part(block, path)) for path in family.norms + family.head_norms)
    activation = ACTIVATIONS[type(part(block, family.activation)).__name__]
    return Layer(
        Linear(qkv, first_norm),
        Linear(projection),
        Linear(up, second_norm, activation, gated=len(up) == 2),
        Linear(down),
        attention.head_dim,
        _scale(attention, config),
        window,
        *head_norms,
    )


def _require_known_modules(family: Family, block: nn.Module) -> None:
    containers = [family.prefix + name for name in CONTAINERS]
    roles: dict[str, Any] = {
        **{path: ("Linear", "Conv1D") for paths in family.products for path in paths},
        **dict.fromkeys(family.norms + family.head_norms, ("LayerNorm", f"{family.prefix}RMSNorm")),
        family.activation: ACTIVATIONS,
    }
    roles |= {path.rpartition(".")[0]: containers for path in roles}
    modules = dict(block.named_modules(remove_duplicate=False))
    require(roles.keys() <= modules.keys(), "a block lacks one of its modules")
    for path, module in modules.items():
        kind = type(module)
        if path.endswith("rotary_fn") and kind.__module__.startswith(HUB_KERNELS):
            continue
        is_rotary = path.endswith("rotary_emb") and kind.__name__.endswith("RotaryEmbedding")
        names = roles.get(path, [kind.__name__ if is_rotary else "Dropout"])
        where = f"{path or 'a block'} ({kind.__module__}.{kind.__name__})"
        require(_is_one_of(module, names), f"{where} is not a module that the kernels know")
        require(runs_its_own_code(module), f"{where} has a hook, or another forward")
        require(not module.training, "it is in training mode; call `.eval()`")


def runs_its_own_code(module: nn.Module) -> bool:
    # Asking for hidden states leaves transformers' hooks behind, or the module's own method as an attribute.
    own = type(module).forward
    hooks = [hook for hook in module._forward_hooks.values() if not _is_recording_hook(hook)]
    return (
        not hooks and not module._forward_pre_hooks and is_library_code(own) and module.forward == own.__get__(module)
    )


def is_library_code(function: Any) -> bool:
    """By its globals: `functools.wraps` copies `__module__`."""
    home: str = getattr(function, "__globals__", {}).get("__name__", "")
    if hasattr(function, "__wrapped__"):
        return home.startswith(("torch.", "transformers.", HUB_KERNELS)) and is_library_code(function.__wrapped__)
    return home.startswith(LIBRARIES)


def _is_recording_hook(hook: Any) -> bool:
    return getattr(hook, "__name__", "") == "output_capturing_hook" and hook.__module__.startswith("transformers.")


def _parameter(module: nn.Module, name: str) -> Any:
    """One that the fingerprint watches."""
    tensor = getattr(module, name, None)
    is_plain = tensor is module._parameters.get(name) and type(tensor) in (nn.Parameter, Tensor, type(None))
    require(is_plain and (tensor is not None or name == "bias"), f"a {type(module).__name__} has no plain {name}")
    return tensor


def _matrix(module: nn.Module) -> Matrix:
    require(_parameter(module, "weight").dim() == 2, "a weight is not a matrix")
    return Matrix(weight_of(module), _parameter(module, "bias"))


def _norm(module: Any) -> Norm:
    if type(module) is torch.nn.LayerNorm:
        return Norm(_parameter(module, "weight"), _parameter(module, "bias"), module.eps, centred=True)
    return Norm(_parameter(module, "weight"), None, module.variance_epsilon, centred=False)


def _scale(attention: Any, config: Any) -> float:
    if hasattr(attention, "scaling"):
        return float(attention.scaling)
    scale: float = attention.head_dim**-0.5
    # Until it had `scaling`, GPT-2 heeded these two in its eager attention alone.
    if attention_implementation(config) == "eager":
        scale = scale if getattr(attention, "scale_attn_weights", True) else 1
        scale /= attention.layer_idx + 1 if getattr(attention, "scale_attn_by_inverse_layer_idx", False) else 1
    return scale
