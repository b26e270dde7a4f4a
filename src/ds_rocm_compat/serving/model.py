"""Builds each of DeepSpeed's models from parts that heed all of its settings. Its own code still joins them."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from ..fixes.python.patching import replace
from ..messages import CompatError
from .attention import Attention
from .linear import Linear
from .settings import FAMILIES, first_of, read, refuse

V2 = "deepspeed.inference.v2"


def upstream(name: str) -> Any:
    return sys.modules[f"{V2}.{name}"]


def _load(builder: str) -> Any:
    return getattr(sys.modules["deepspeed.ops.op_builder"], builder)().load()


def linear_for(config: Any, engine_config: Any, **changes: Any) -> Linear:
    """In place of `heuristics.instantiate_linear`."""
    mode = engine_config.quantization.quantization_mode
    if mode not in (None, "wf6af16"):
        raise CompatError(f"The only quantization_mode is 'wf6af16', and not {mode!r}.")
    dtype = getattr(config.input_dtype, "value", config.input_dtype)
    kinds = _load("InferenceCoreBuilder"), upstream("inference_parameter").InferenceParameter, dtype
    settings = {"inputs": config.in_channels, "outputs": config.out_channels, "is_fp6": bool(mode)}
    settings |= {
        "activation": int(config.activation),
        "is_gated": upstream("inference_utils").is_gated(config.activation),
    }
    return Linear(*kinds, config.max_tokens, **{**settings, **changes})


def mend(model_class: Any) -> None:
    family = FAMILIES.get(model_class.__module__.split(".")[-2])
    initialise, own_dtype = model_class.__init__, model_class.activation_dtype.fget
    own_inner_width, own_longest = model_class.intermediate_dim.fget, model_class.max_sequence_length.fget

    @functools.wraps(initialise)
    def __init__(model: Any, config: Any, engine_config: Any, base_mp_group: Any) -> None:
        if family is None:
            raise refuse(f"{model_class.__name__} on ROCm yet")
        model.settings = read(family, config, engine_config.tensor_parallel.tp_size)
        initialise(model, config, engine_config, base_mp_group)
        _pass_settings_on(model)

    def activation_dtype(model: Any) -> Any:
        """DeepSpeed runs Qwen's models in fp16, whose range their activations can exceed."""
        dtype = first_of(model.config, "dtype", "torch_dtype")
        kinds = upstream("inference_utils").DtypeEnum
        return kinds(dtype) if dtype in (torch.float16, torch.bfloat16) else own_dtype(model)

    def mlp_activation_fn(model: Any) -> Any:
        """Only for the shapes: `_pass_settings_on` names the function."""
        kinds = upstream("inference_utils").ActivationType
        return kinds.SiGLU if model.settings.is_gated else kinds.RELU

    replace(
        model_class,
        __init__=__init__,
        activation_dtype=property(activation_dtype),
        mlp_activation_fn=property(mlp_activation_fn),
        intermediate_dim=property(lambda model: first_of(model.config, "ffn_hidden_size") or own_inner_width(model)),
        max_sequence_length=property(lambda model: min(model.settings.longest_text, own_longest(model))),
        make_attn_layer=_make_attention,
    )
    if hasattr(model_class, "_build_global_attention"):
        model_class._build_global_attention = lambda model: model.attn
    if hasattr(model_class, "make_shared_expert_gate_layer"):
        _mend_shared_experts(model_class)


def _make_attention(model: Any) -> None:
    model.attn = Attention(model, model.settings, _load("RaggedOpsBuilder"))


def _mend_shared_experts(model_class: Any) -> None:
    """Qwen's. DeepSpeed guesses the experts' width, and reads eight rows of a gate that has one."""

    def make_gate(model: Any) -> None:
        like = model.shared_expert_mlp_2
        model.shared_expert_gate = Linear(
            like.kernels, like.parameter_class, like.dtype, like.most_tokens, model.model_dim, 1
        )

    def make_experts(model: Any) -> None:
        width = upstream("model_implementations.sharding").sharded_intermediate_dim
        config = upstream("modules.configs").DSMoEConfig(
            max_tokens=model.engine_config.state_manager.max_ragged_batch_size,
            model_dim=model.model_dim,
            intermediate_features=width(model.config.moe_intermediate_size, model.tp_size, model.tp_rank),
            activation=model.mlp_activation_fn,
            n_experts=model.n_experts,
            top_k=model.n_top_k,
            input_dtype=model.activation_dtype,
            output_dtype=model.activation_dtype,
            normalize_scores=model.normalize_expert_scores,
        )
        model.moe = upstream("modules.heuristics").instantiate_moe(config, model.engine_config)

    replace(model_class, make_shared_expert_gate_layer=make_gate, make_moe_layer=make_experts)


class _Activation(int):
    """DeepSpeed's wrappers ask theirs for its number."""

    value = property(int)


def _pass_settings_on(model: Any) -> None:
    settings = model.settings
    for part in (part for module in model.modules() for part in vars(module).values()):
        if type(part).__module__.startswith(f"{V2}.kernels") and hasattr(part, "epsilon"):
            part.epsilon = settings.epsilon
    for name in ("mlp_1", "shared_expert_mlp_1"):
        if hasattr(model, name):
            getattr(model, name).activation = settings.activation
    if hasattr(model, "moe"):
        model.moe._activation.act_fn = _Activation(settings.activation)
