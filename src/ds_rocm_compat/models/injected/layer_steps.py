"""Takes one of DeepSpeed's layers through its op. Its own modules would spend most of a token's time in Python."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

SUFFIXES = {torch.float32: "_fp32", torch.float16: "_fp16", torch.bfloat16: "_bf16"}
NONE = torch.empty(0, device="cpu")  # how the op takes an absent tensor


@functools.cache
def _functions(op: Any, dtype: torch.dtype) -> Any:
    return SimpleNamespace(**{name.removesuffix(SUFFIXES[dtype]): value for name, value in vars(op).items()})


def run(layer: Any, x: Tensor, text: tuple[Any, ...]) -> list[Tensor]:
    """The result, and a decoder's keys and values. `text` is what `__attend__` takes of the call."""
    config, attention = layer.config, layer.attention
    op = _functions(attention.score_context_func.inference_module, x.dtype)
    qkv, normed = _project(op, layer, attention, x)
    scale = attention.norm_factor**-2 if config.scale_attention else 1.0
    heads = config.window_size * config.local_attention, attention.num_attention_heads_per_partition, scale
    rotary = config.rotary_dim, config.rotate_half, config.rotate_every_two, config.rope_theta
    context, *cached = op.__attend__(qkv, *text, *heads, *rotary)
    attended = op.vector_matmul(context, attention.attn_ow, False, NONE, False, config.transposed_mode)
    if config.mp_size > 1 and config.mlp_after_attn:
        torch.distributed.all_reduce(attended, group=attention.mp_group)
    x = _feed_forward(op, config, layer.mlp, x, normed, attended, attention.attn_ob)
    if config.mp_size > 1:
        torch.distributed.all_reduce(x, group=attention.mp_group)
    return [x if config.pre_layer_norm else op.layer_norm(x, layer.norm_w, layer.norm_b, config.epsilon), *cached]


def _project(op: Any, layer: Any, attention: Any, x: Tensor) -> Any:
    config, weight, bias = layer.config, attention.attn_qkvw, attention.attn_qkvb
    added, transposed = NONE if bias is None else bias, config.transposed_mode
    if not config.pre_layer_norm:
        return op.linear_layer(x, weight, added, bias is not None, False, 1, transposed, 0.0), None
    if config.norm_type.name == "RMSNorm":
        return op.rms_qkv_gemm(x, weight, NONE, layer.norm_w, config.epsilon, False, transposed)
    norm = layer.norm_w, layer.norm_b, config.epsilon
    return op.qkv_gemm(x, weight, NONE, added, *norm, bias is not None, False, transposed)


def _feed_forward(op: Any, config: Any, mlp: Any, x: Tensor, normed: Tensor, attended: Tensor, bias: Any) -> Any:
    """The op sums into its "residual". That is never `x`, which the caller may keep as a hidden state."""
    up, down, gain, last_bias = mlp.inter_w, mlp.output_w, mlp.attn_nw, mlp.output_b
    settings = NONE, NONE, False, config.mlp_act_func_type, config.transposed_mode
    order = config.pre_layer_norm, config.mlp_after_attn
    if config.norm_type.name == "RMSNorm":
        fed, total = op.rms_mlp_gemm(x, attended, up, down, gain, config.epsilon, *settings)
        return op._vector_add(total, fed, 1 / config.mp_size)
    if gain is None:  # one norm serves the attention and the MLP
        fed = op.fused_gemm_gelu(normed, up, NONE, mlp.inter_b, down, NONE, False, config.transposed_mode)
    else:
        tensors = attended, x, bias, up, down, mlp.inter_b, gain, mlp.attn_nb
        fed, normed = op.mlp_gemm(*tensors, config.epsilon, *order, *settings)
    if not config.pre_layer_norm:
        terms = normed, attended
    elif config.mlp_after_attn or config.mp_size == 1:  # then the two have the same share in the sum
        terms = attended, x
    else:
        terms = x.detach().clone(), attended
    biases = last_bias if bias is None else bias, last_bias
    return op.residual_add_bias(fed, *terms, *biases, config.mp_size, order[1], bias is not None, order[0])
