"""`save_pretrained` of a quantized model, in a form that transformers loads without us."""

from __future__ import annotations

import re
from typing import Any

from torch import nn

from ...messages import say
from ..fused import bodies_in, family_of
from ..fused.bound import BoundMethod
from ..fused.quantized_linear import QuantizedLinear
from .formats import COMPRESSED

LAYOUT = "pack-quantized"


def quantized_layers(model: nn.Module) -> dict[str, QuantizedLinear]:
    return {
        path: module for path, module in model.named_modules(remove_duplicate=False) if type(module) is QuantizedLinear
    }


def bind_saving(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(type(module), "save_pretrained") and quantized_layers(module):
            QuantizedSaving.bind(module, "save_pretrained")


class QuantizedSaving(BoundMethod):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.module
        if any(family and family.has_conv1d for family in map(family_of, bodies_in(model))):
            say(f"{type(model).__name__} is saved with dequantized weights, because {COMPRESSED} has no Conv1D")
            return self.__wrapped__(*args, **{**kwargs, "state_dict": _dequantized(model, kwargs.get("state_dict"))})
        model.config.quantization_config = _description(model)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            del model.config.quantization_config


def _dequantized(model: Any, given: dict[str, Any] | None) -> dict[str, Any]:
    layers, state = quantized_layers(model), model.state_dict() if given is None else given
    state = {name: tensor for name, tensor in state.items() if name.rpartition(".weight_")[0] not in layers}
    in_blocks = {id(module) for body in bodies_in(model) for module in body.modules()}
    for path, layer in layers.items():
        weight = layer.weights.to(model.dtype).cpu()
        state[f"{path}.weight"] = weight.t().contiguous() if id(layer) in in_blocks else weight
    return state


def _description(model: nn.Module) -> dict[str, Any]:
    paths_by_scheme: dict[tuple[int, int | None, bool], list[str]] = {}
    for path, layer in quantized_layers(model).items():
        weights = layer.weights
        group_size = weights.group_size if weights.scales.shape[1] > 1 else None
        paths_by_scheme.setdefault((weights.bits, group_size, weights.zero_points is None), []).append(path)
    groups = {
        f"group_{index}": {
            "format": LAYOUT,
            "targets": ["Linear"] if len(paths_by_scheme) == 1 else [f"re:{re.escape(path)}$" for path in paths],
            "weights": {
                "type": "int",
                "num_bits": bits,
                "symmetric": is_symmetric,
                "strategy": "group" if group_size else "channel",
                "group_size": group_size,
            },
        }
        for index, ((bits, group_size, is_symmetric), paths) in enumerate(paths_by_scheme.items())
    }
    return {
        "quant_method": COMPRESSED,
        "format": LAYOUT,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [path for path, module in model.named_modules() if isinstance(module, nn.Linear)],
    }
