"""Makes sure that a body computes what its family's steps say. Whatever is not listed here is unsupported."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..hf.interface import attention_implementation
from ..hf.library_code import HUB_KERNELS, ReachedCode, is_library_code, is_one_of, runs_its_own_code
from ..unsupported import require
from . import reference
from .families import AttentionAt, Family, LinearAt, require_readable
from .quantized_linear import QuantizedLinear
from .reader import ACTIVATIONS, part
from .shards import is_plain_shard

ATTENTION_IMPLEMENTATIONS = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention")
CONTAINERS = ("Block", "DecoderLayer", "Attention", "SdpaAttention", "FlashAttention2", "MLP")
LINEARS = ("Linear", "Conv1D")
USE_SDPA = 'load it with `attn_implementation="sdpa"`'


def norm_classes(family: Family) -> tuple[str, str]:
    return "LayerNorm", f"{family.prefix}RMSNorm"


def is_unchanged(module: Any, classes: Collection[str], code: ReachedCode) -> bool:
    return (
        is_one_of(module, classes)
        and not (code.replaced_in(type(module)) or code.replaced_on(module))
        and runs_its_own_code(module)
    )


def is_plain_embedding(module: Any, code: ReachedCode) -> bool:
    return is_unchanged(module, ["Embedding"], code) and module.max_norm is None and "weight" in module._parameters


def is_plain_quantized(module: Any) -> bool:
    return type(module) is QuantizedLinear and _has_no_hooks(module)


def _has_no_hooks(module: Any) -> bool:
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def require_known_body(family: Family, body: Any, code: ReachedCode) -> None:
    blocks, config = body._modules[family.blocks], body.config
    require_readable(family)
    _require_none_replaced(code.replaced_in(type(body), ["forward"]) + code.replaced_in_caches())
    require(is_library_code(type(body).forward), "its forward has been replaced; undo that patch")
    _require_none_replaced([name for name in code.replaced_on(body) if hasattr(type(body), name.partition(".")[2])])
    require(
        type(blocks) is nn.ModuleList and 0 < len(blocks) <= config.num_hidden_layers,
        "its list of blocks differs from its config",
    )
    implementation = attention_implementation(config)
    require(implementation in ATTENTION_IMPLEMENTATIONS, f"its attention is {implementation}; {USE_SDPA}")
    is_causal = getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)
    require(is_causal, "its attention is not causal")
    roles = dict(_roles(family))
    roles |= {path.rpartition(".")[0]: [family.prefix + name for name in CONTAINERS] for path in roles}
    for index, block in enumerate(blocks):
        _require_known_modules(block, f"{family.blocks}.{index}", roles, code)
        attention = part(block, family.attention)
        require(
            getattr(attention, "layer_idx", None) in (None, index),
            "its blocks were reordered; set each attention's `layer_idx`",
        )
        if implementation == "eager" and (mask := attention._buffers.get("bias")) is not None and not mask.is_meta:
            require(
                mask.bool().equal(torch.ones_like(mask, dtype=torch.bool).tril()),
                f"the causal mask in block {index} has been changed",
            )


def attends_plainly(family: Family, body: Any) -> bool:
    """Whether a prompt may go to torch's attention. The others may need less memory, and have rules of their own."""
    attentions = [part(block, family.attention) for block in body._modules[family.blocks]]
    is_causal = all(getattr(attention, "is_causal", True) for attention in attentions)
    return is_causal and attention_implementation(body.config) in ("eager", "sdpa")


def _require_none_replaced(names: Sequence[str]) -> None:
    require(not names, f"{names and names[0]} has been replaced by other code; undo that patch")


def _roles(family: Family) -> Iterator[tuple[str, Collection[str]]]:
    """The classes that may stand at each path of a block."""
    for step in family.steps:
        if isinstance(step, LinearAt):
            yield from ((path, LINEARS) for path in step.paths.split())
            if step.activation:
                yield step.activation, ACTIVATIONS
            norms = [step.norm]
        else:
            norms = [step.query_norm, step.key_norm] if isinstance(step, AttentionAt) else [step.path]
        yield from ((path, norm_classes(family)) for path in norms if path)


def _require_known_modules(block: nn.Module, name: str, roles: dict[str, Collection[str]], code: ReachedCode) -> None:
    modules = dict(block.named_modules(remove_duplicate=False))
    for path, module in modules.items():
        kind, where = type(module), f"{name}.{path}".rstrip(".")
        if path.endswith("rotary_fn") and kind.__module__.startswith(HUB_KERNELS):
            continue
        if (kind is QuantizedLinear or is_plain_shard(module)) and roles.get(path) == LINEARS:
            code.watch(kind, "forward")
            require(_has_no_hooks(module), f"{where} has a hook or another forward; remove that")
            continue
        is_rotary = path.endswith("rotary_emb") and kind.__name__.endswith("RotaryEmbedding")
        is_known = is_one_of(module, roles.get(path, [kind.__name__ if is_rotary else "Dropout"]))
        require(
            is_known,
            f"{where} is a {kind.__module__}.{kind.__name__}; merge any adapter, or load the model unquantized",
        )
        _require_none_replaced(code.replaced_in(kind) + code.replaced_on(module))
        require(runs_its_own_code(module), f"{where} has a hook or another forward; remove that")
        require(not module.training, "it is in training mode; call `.eval()`")
        if kind.__name__ in ACTIVATIONS:
            require(_is_named_rightly(module), f"{where} does not compute what its class does")
    require(roles.keys() <= modules.keys(), f"{name} lacks one of its modules")


def _is_named_rightly(activation: Any) -> bool:
    """Some keep their function as an attribute, which may be another of torch's."""
    if not any(map(callable, vars(activation).values())):
        return True
    x = torch.linspace(-6, 6, 25, dtype=torch.float64, device="cpu")
    wanted = reference.ACTIVATIONS[ACTIVATIONS[type(activation).__name__]](x)
    return bool(torch.allclose(activation.forward(x.clone()), wanted, atol=1e-5))
