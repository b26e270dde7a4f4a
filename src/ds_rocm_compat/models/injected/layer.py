"""Makes one of DeepSpeed's layers answer as the block that it replaces.

DeepSpeed's layer takes its arguments in an order of its own, drops some, and keeps one KV cache for the whole
process. Here arguments are bound by the block's signature, and each call borrows the caller's keys and values.
"""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...messages import CompatError
from ..gradients import without_backward
from ..hf import past_tokens
from . import layer_steps

PAST_NAMES = ("layer_past", "past_key_value", "past_key_values", "cache")
MASK_NAMES = ("attention_mask", "attn_mask")
# The last four say nothing that the others do not.
SERVED = {*PAST_NAMES, *MASK_NAMES, "position_ids", "alibi", "use_cache"}
SERVED |= {"position_embeddings", "cache_position", "output_hidden_states", "return_dict"}
_newest_values = WeakIdKeyDictionary()  # by their keys. Only these may be appended to in place


@dataclass(frozen=True)
class Manners:
    """How a family's blocks behave in the installed transformers."""

    is_decoder: bool
    returns_tensor: bool
    always_causal: bool  # also where the mask is not


def refuse(what: str) -> CompatError:
    return CompatError(f"DeepSpeed's layers cannot serve {what}. Pass replace_with_kernel_inject=False.")


def adapt(layer: Any, block_class: Any, index: int, manners: Manners) -> None:
    layer.__class__ = _adapted(layer.__class__, block_class)
    layer.index_in_model, layer.manners = index, manners
    # Our op has no workspace, and the next engine takes DeepSpeed's handle on it away.
    layer._should_allocate_workspace = layer._alloc_workspace = False
    vars(layer).pop("allocate_workspace", None)
    if layer.config.bigscience_bloom:
        attention = layer.attention
        rank = torch.distributed.get_rank(attention.mp_group) if layer.config.mp_size > 1 else 0
        own_heads = functools.partial(_with_head_offset, rank * attention.num_attention_heads_per_partition)
        attention.softmax_func.register_forward_pre_hook(own_heads, with_kwargs=True)


def _with_head_offset(offset: int, softmax: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """DeepSpeed picks ALiBi's heads by the rank in the whole job, and not among those that share the model."""
    return args, {**kwargs, "head_offset": offset}


@functools.cache
def parameters_of(block_class: Any) -> list[str]:
    return list(inspect.signature(block_class.forward).parameters)[1:]


@functools.cache
def _adapted(layer_class: Any, block_class: Any) -> Any:
    names = parameters_of(block_class)

    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        given = {name: value for name, value in (*zip(names, args), *kwargs.items()) if value is not None}
        hidden = given.pop(names[0])
        if unserved := [name for name, value in given.items() if name not in SERVED and value is not False]:
            raise refuse(unserved[0])
        if torch.is_grad_enabled():
            hidden, present = _run_with_gradients_on(layer, layer_class.forward, hidden, given)
        else:
            hidden, present = _run(layer, layer_class.forward, hidden, given)
        return hidden if layer.manners.returns_tensor else (hidden, present) if layer.manners.is_decoder else (hidden,)

    members = {
        "forward": forward,
        "layer_past": property(lambda layer: None, lambda layer, kept: None),  # where it would keep the last text
        "__reduce_ex__": lambda layer, protocol: (_blank, (layer_class, block_class), layer.__dict__),
        "_save_to_state_dict": _refuse_state_dict,
        "_load_from_state_dict": _load_own_weights_only,
        "__module__": __name__,
    }
    # transformers finds the layers whose hidden states it records by their class.
    return type(layer_class.__name__, (layer_class, block_class), members)


def _blank(layer_class: Any, block_class: Any) -> Any:
    return object.__new__(_adapted(layer_class, block_class))


def _refuse_state_dict(layer: Any, *args: Any, **kwargs: Any) -> None:
    raise CompatError(
        "This model has DeepSpeed's layers, and transformers would load their state_dict as random blocks. "
        "Take it before init_inference, or pass save_mp_checkpoint_path."
    )


def _load_own_weights_only(layer: Any, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
    """With `strict=False`, the weights of the block that it replaced would be dropped."""
    own = {prefix + name for name, _ in layer.named_parameters(remove_duplicate=False)}
    if foreign := [name for name in state if name.startswith(prefix) and name not in own]:
        raise CompatError(f"DeepSpeed's layers have no place for {foreign[0]}. Load it before init_inference.")
    torch.nn.Module._load_from_state_dict(layer, state, prefix, *args, **kwargs)


def _past_of(given: dict[str, Any]) -> Any:
    return next((given[name] for name in PAST_NAMES if name in given), None)


def _run_with_gradients_on(layer: Any, forward: Any, hidden: Tensor, given: dict[str, Any]) -> tuple[Tensor, Any]:
    """Apps often leave them on, so only `backward()` raises."""
    past = past_tokens.read(_past_of(given), layer.index_in_model) if layer.manners.is_decoder else ()
    with torch.no_grad():
        result, present = _run(layer, forward, hidden, given)
    return without_backward(result, hidden, *past, *layer.parameters()), present


def _run(layer: Any, forward: Any, hidden: Tensor, given: dict[str, Any]) -> tuple[Tensor, Any]:
    past = _past_of(given)
    mask = next((given[name] for name in MASK_NAMES if name in given), None)
    config, manners = layer.config, layer.manners
    if config.bigscience_bloom:  # its attention is in Python, on the caller's cache
        x = hidden.detach().to(config.dtype, copy=True)  # the layer sums into it
        with torch.cuda.device_of(x):
            x, present, *_ = forward(
                layer, x, attention_mask=mask, layer_past=past, alibi=given["alibi"], use_cache=True
            )
        return x.to(hidden.dtype), present
    if mask is not None and (mask.dim() == 2 or not mask.is_floating_point()):
        mask = mask.bool()
    if past is not None and not manners.is_decoder:
        raise refuse("a cache in an encoder")
    keys, values = past_tokens.read(past, layer.index_in_model)
    may_append = keys is not None and _newest_values.pop(keys, None) is values
    mask_says_all = mask is not None and mask.dim() == 4 and mask.shape[2] > 1 and not manners.always_causal
    text = mask, keys, values, may_append, given.get("position_ids"), manners.is_decoder
    x, *cached = layer_steps.run(layer, hidden.to(config.dtype), (*text, manners.is_decoder and not mask_says_all))
    if not cached:
        return x.to(hidden.dtype), None
    _newest_values[cached[0]] = cached[1]
    return x.to(hidden.dtype), past_tokens.write(past, layer.index_in_model, *cached)
