"""Makes FusedAdam count the steps of each weight, where it counts those of a group's last weight alone.

Without it: wrong steps once a weight has gone without a gradient, or in a group of two dtypes.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from types import ModuleType
from typing import Any

import torch

from ...messages import CompatError
from .patching import replace

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def apply(module: ModuleType) -> None:
    optimizer_class, launch = module.FusedAdam, module.multi_tensor_applier

    @functools.wraps(optimizer_class.step)
    def step(optimizer: Any, closure: Any = None, *, grad_scaler: Any = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in optimizer.param_groups:
            for (count, *_), tensors in _advance(optimizer, group).items():
                launch(
                    optimizer.multi_tensor_adam,
                    optimizer._dummy_overflow_buf,
                    [list(kind) for kind in zip(*tensors)],
                    group["lr"],
                    *group["betas"],
                    group["eps"],
                    count,
                    optimizer.adam_w_mode,
                    int(group.get("bias_correction", True)),
                    group["weight_decay"],
                )
        return loss

    replace(optimizer_class, step=step)


def _advance(optimizer: Any, group: dict[str, Any]) -> dict[tuple[Any, ...], list[tuple[torch.Tensor, ...]]]:
    """Counts this step, and returns the tensors of each launch: one for each count, dtype and GPU."""
    weights = [weight for weight in group["params"] if weight.grad is not None]
    if any(weight.grad.is_sparse or weight.dtype not in DTYPES for weight in weights):
        raise CompatError("FusedAdam needs dense gradients in fp16, bf16 or fp32.")
    for setting in filter(group.get, ("amsgrad", "maximize")):  # from a group of its own, or from torch's state
        raise CompatError(f"FusedAdam does not implement {setting}. Turn it off, or use torch's optimizer.")
    _spread_shared_count(optimizer, group)
    launches = defaultdict(list)
    for weight in weights:
        state = optimizer.state[weight]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(weight.data), exp_avg_sq=torch.zeros_like(weight.data))
        state["step"] = int(state["step"]) + 1  # torch's Adam stores a tensor
        tensors = weight.grad.data, weight.data, state["exp_avg"], state["exp_avg_sq"]
        launches[state["step"], weight.dtype, weight.device].append(tensors)
    return launches


def _spread_shared_count(optimizer: Any, group: dict[str, Any]) -> None:
    """Resumes from a state that was stored without this fix.

    There, a weight can have moments although its count never left the group's first. Each step was instead counted
    once for each dtype, on whichever weight came last.
    """
    first, group["step"] = int(group.get("step", 0)), 0  # ZeRO's checkpoints need the key
    states = {weight: state for weight in group["params"] if (state := optimizer.state.get(weight))}
    counts = [int(state.get("step", first)) - first for state in states.values()]
    if 0 in counts:
        steps = first + sum(counts) // len({weight.dtype for weight in states})
        for state in states.values():
            state["step"] = steps
