"""The linear layers that DeepSpeed's AutoTP leaves on one rank. Each holds its shard as [outputs, inputs]."""

from __future__ import annotations

from typing import Any

HOME = "deepspeed.module_inject.layers"
BY_OUTPUTS = ("LinearLayer", "fused_LinearLayer", "GateUpPack_LinearLayer")
BY_INPUTS = "LinearAllreduce"  # whose results are summed over the ranks, before the bias
OTHER_WAYS = ("gather_output", "defer_collectives_to_compiler")


def is_shard(module: Any) -> bool:
    return type(module).__module__ == HOME and type(module).__name__ in (*BY_OUTPUTS, BY_INPUTS)


def is_summed(module: Any) -> bool:
    return is_shard(module) and type(module).__name__ == BY_INPUTS and module.mp_group is not None


def is_plain_shard(module: Any) -> bool:
    is_deepspeeds = getattr(type(module).forward, "__globals__", {}).get("__name__") == HOME
    return is_shard(module) and is_deepspeeds and not any(getattr(module, name, False) for name in OTHER_WAYS)
