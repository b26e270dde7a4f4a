"""Lets the ranks that share a model decide and run things together, so that none waits for one that has failed."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..fixes.python.patching import nothing, shadowed
from .unsupported import Unsupported, require

COLLECTIVES = ("all_reduce", "inference_all_reduce", "all_gather", "all_gather_into_tensor")  # of deepspeed.comm
FAILED, DONE = -1, -2  # any other state is the size of the tensor that a rank is about to share


class _Disagreement(Unsupported):
    """Every rank has raised this or its own fault, so there is nobody left to tell."""


def is_parallel(config: Any) -> bool:
    return bool(config.tensor_parallel.tp_size > 1 or config.tensor_parallel.mpu)


def lowest(group: Any, own: int) -> int:
    """Of the numbers that the ranks give. Each of them must come here."""
    return own if group is None else min(_states(group, own))


def sum_over(group: Any, tensor: torch.Tensor) -> None:
    """In place, and by the same collective as DeepSpeed's layers."""
    sys.modules["deepspeed.comm"].inference_all_reduce(tensor, group=group)


@contextmanager
def in_step(group: Any) -> Iterator[None]:
    """The body fails on all ranks or on none. They compare notes before each of DeepSpeed's collectives, and last."""
    if group is None:
        yield
        return
    require(torch.cuda.is_available(), "torch sees no GPU; run `ds-rocm-compat doctor`")
    require(torch.distributed.get_rank(group) >= 0, "this rank is not among the first tp_size")
    comm = sys.modules["deepspeed.comm"]
    guarded = {
        name: functools.partial(_agree_and_call, group, vars(comm)[name]) for name in COLLECTIVES & vars(comm).keys()
    }
    try:
        with shadowed(comm, **guarded, broadcast=nothing):  # the engine broadcasts its seed to ranks of other groups
            yield
    except _Disagreement:
        raise
    except Exception:
        _states(group, FAILED)
        raise
    _agree(group, DONE)


def _agree_and_call(group_in_step: Any, collective: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    _agree(group_in_step, tensor.numel() if torch.is_tensor(tensor) else len(tensor))
    return collective(tensor, *args, **kwargs)


def _agree(group: Any, state: int) -> None:
    states = _states(group, state)
    if states != {state}:
        raise _Disagreement("the trial failed on another rank" if FAILED in states else "the ranks fell out of step")


def _states(group: Any, own: int) -> set[int]:
    states = torch.zeros(torch.distributed.get_world_size(group), dtype=torch.int64, device="cuda")
    states[torch.distributed.get_rank(group)] = own
    torch.distributed.all_reduce(states, group=group)
    return set(states.tolist())
