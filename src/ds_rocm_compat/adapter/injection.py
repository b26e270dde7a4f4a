"""Makes the layers that `init_inference` injects answer to transformers as its own blocks do.

DeepSpeed's layer takes its arguments in an order of its own, and keeps a private KV cache that
it never compares with the caller's. We bind arguments by the replaced block's signature, and
keep the two caches the same.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..messages import CompatError
from ..pairing import ADVICE, injection_fault
from . import past_tokens

PAST_NAMES = ("layer_past", "past_key_value", "past_key_values", "cache")
NOT_COMPUTED = ("output_attentions", "head_mask", "layer_head_mask", "encoder_hidden_states")
TANH_GELUS = ("NewGELUActivation", "FastGELUActivation", "PytorchGELUTanh", "GELUTanh")


def mend(module: ModuleType) -> None:
    original = module.replace_module

    @functools.wraps(original)
    def replace_module(model: Any, orig_class: Any, replace_fn: Any, *args: Any, **kwargs: Any) -> Any:
        return original(model, orig_class, functools.partial(_replace, replace_fn), *args, **kwargs)

    module.replace_module = replace_module  # type: ignore[attr-defined]


def _replace(replace_fn: Callable[..., Any], block: Any, policy: Any, index: int = 0, *args: Any, **kwargs: Any) -> Any:
    if not type(block).__module__.startswith("transformers."):
        return replace_fn(block, policy, index, *args, **kwargs)
    model_type, version = type(block).__name__, sys.modules["transformers"].__version__
    try:
        layer = replace_fn(block, policy, index, *args, **kwargs)
    except AttributeError as error:
        raise CompatError(
            f"This DeepSpeed cannot inject into {model_type} of transformers {version} ({error}). {ADVICE}"
        ) from error
    attention = getattr(getattr(layer, "attention", None), "score_context_func", None)
    resume = getattr(getattr(attention, "inference_module", None), "__resume_kv_cache__", None)
    if not resume:  # tensor parallelism without kernels, or DeepSpeed's Python fallbacks
        return layer
    is_decoder = layer.config.triangular_masking and not model_type.startswith("CLIP")
    if fault := injection_fault(model_type, is_decoder, version):
        raise CompatError(fault)
    if setting := _ignored_setting(block):
        raise CompatError(
            f"DeepSpeed's kernels would ignore this model's {setting}. Pass replace_with_kernel_inject=False."
        )
    if not layer.config.bigscience_bloom:  # its attention is in Python, on the caller's cache
        layer.index_in_model = index
        layer.__class__ = _adapted(layer.__class__, block.__class__, is_decoder, resume)
    return layer


def _ignored_setting(block: Any) -> str | None:
    if type(block).__name__ == "GPT2Block":
        served = {
            "activation_function": type(block.mlp.act).__name__ in TANH_GELUS,
            "scale_attn_weights": block.attn.scale_attn_weights,
            "scale_attn_by_inverse_layer_idx": not block.attn.scale_attn_by_inverse_layer_idx,
        }
    else:
        configs = [part.config for part in block.modules() if hasattr(part, "config")]
        served = {"rope_scaling": not any(getattr(config, "rope_scaling", None) for config in configs)}
    return next((setting for setting, is_served in served.items() if not is_served), None)


@functools.cache
def _adapted(layer_class: Any, block_class: Any, is_decoder: bool, resume: Callable[..., None]) -> type:
    signature = inspect.signature(block_class.forward)
    returns_tensor = signature.return_annotation in (torch.Tensor, "torch.Tensor")

    def encode(layer: Any, *args: Any, **kwargs: Any) -> Any:
        resume(layer.config.layer_id, None, None)  # or a text of one token would continue the last
        args = tuple(value.clone() if value is args[0] else value for value in args)
        return layer_class.forward(layer, *args, **kwargs)

    def decode(layer: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(list(signature.parameters)[1:], args)), **kwargs}
        for name in NOT_COMPUTED:
            if given.get(name) is not None and given[name] is not False:
                raise CompatError(f"DeepSpeed's kernels cannot serve {name}. Pass replace_with_kernel_inject=False.")
        past = next((given[name] for name in PAST_NAMES if given.get(name) is not None), None)
        resume(layer.config.layer_id, *past_tokens.read(past, layer.index_in_model))
        # The layer sums into its input, which the caller may keep as a hidden state.
        hidden = given["hidden_states"].clone()
        hidden, (keys, values) = layer_class.forward(
            layer, hidden, attention_mask=given.get("attention_mask"), use_cache=True
        )
        layer.layer_past = None
        present = past_tokens.write(past, layer.index_in_model, keys, values)
        return hidden if returns_tensor else (hidden, present)

    # transformers 5 finds the layers whose hidden states it records by their class.
    bases = (layer_class, block_class) if is_decoder else (layer_class,)
    return type(layer_class.__name__, bases, {"forward": decode if is_decoder else encode, "__module__": __name__})
