"""Makes the CPU optimizers refuse settings that they would ignore, and resume with their states in fp32.

Without it: `amsgrad` has no effect, and the states of 16-bit weights are rounded or misread after a resume.
"""

from __future__ import annotations

import functools
import itertools
from types import ModuleType
from typing import Any

import torch

from ...messages import CompatError
from .patching import replace

# By module: its optimizer, and the settings of torch's that it lacks.
OPTIMIZERS = {
    "cpu_adam": ("DeepSpeedCPUAdam", ("amsgrad", "maximize")),
    "cpu_adagrad": ("DeepSpeedCPUAdagrad", ("lr_decay", "maximize")),
    "cpu_lion": ("DeepSpeedCPULion", ("maximize",)),
}


def apply(module: ModuleType) -> None:
    name, lacking = OPTIMIZERS[module.__name__.rpartition(".")[2]]
    optimizer_class = getattr(module, name)
    add_group, load = optimizer_class.add_param_group, optimizer_class.load_state_dict

    def require_known(group: dict[str, Any]) -> None:
        for setting in filter(group.get, lacking):
            raise CompatError(f"{name} does not implement {setting}. Turn it off, or use torch's optimizer.")

    @functools.wraps(add_group)
    def add_param_group(optimizer: Any, param_group: dict[str, Any]) -> None:
        require_known({**optimizer.defaults, **param_group})
        add_group(optimizer, param_group)

    @functools.wraps(load)
    def load_state_dict(optimizer: Any, state_dict: dict[str, Any]) -> None:
        for group in state_dict["param_groups"]:
            require_known(group)
        load(optimizer, state_dict)
        if getattr(optimizer, "fp32_optimizer_states", True):
            _restore_fp32_states(optimizer, state_dict)

    replace(optimizer_class, add_param_group=add_param_group, load_state_dict=load_state_dict)
    # An optimizer that was refused has no native half to destroy.
    destroy = optimizer_class.__del__
    replace(optimizer_class, __del__=lambda optimizer: destroy(optimizer) if hasattr(optimizer, "opt_id") else None)


def _restore_fp32_states(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """torch has cast them to their weights' dtype."""
    keys, weights = (
        itertools.chain.from_iterable(group["params"] for group in groups)
        for groups in (state_dict["param_groups"], optimizer.param_groups)
    )
    for key, weight in zip(keys, weights):
        for name, stored in state_dict["state"].get(key, {}).items():
            if name.startswith("exp_avg") and optimizer.state[weight][name].dtype != torch.float32:
                optimizer.state[weight][name] = stored.to(weight.device, torch.float32, copy=True)
