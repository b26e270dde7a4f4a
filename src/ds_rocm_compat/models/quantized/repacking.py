"""Puts our module in the place of each layer that another library has quantized."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...messages import CompatError, say
from ..fused import bodies_in, guards
from ..fused.quantized_linear import QuantizedLinear
from ..hf.library_code import LIBRARIES, is_one_of
from ..unsupported import Unsupported, require
from . import saving
from .formats import COMPRESSED, GPTQ, Format

# The layers of gptqmodel, AutoGPTQ and AutoAWQ that keep their tensors as the checkpoint has them. Others shuffle them.
PLAIN_LAYERS = """TorchLinear TorchQuantLinear TritonV2Linear TritonV2QuantLinear TorchAtenLinear TorchFusedLinear
    AwqTorchLinear AwqGEMMLinear AwqGEMMTritonLinear TorchAtenAwqLinear TorchFusedAwqLinear""".split()
MARKS = (
    "is_quantized",
    "quantization_method",
    "hf_quantizer",
    "quantize_config",
)  # that transformers leaves on a model
_USE_CHECKPOINT = "load it with `checkpoint=`"


def _settings_of(module: Any) -> Mapping[str, Any] | None:
    settings = getattr(vars(module).get("config"), "quantization_config", None)
    return settings.to_dict() if hasattr(settings, "to_dict") else settings  # type: ignore[union-attr]


def foreign_models(model: nn.Module) -> list[Any]:
    """The parts that transformers has loaded with another library's quantized layers."""
    return [module for module in model.modules() if vars(module).get("is_quantized") is True]


def has_foreign_layers(model: nn.Module) -> bool:
    """Their codes mean nothing without their scales, so they keep their dtypes."""
    has_codes = any(weight.is_floating_point() and weight.element_size() == 1 for weight in model.parameters())
    return has_codes or bool(foreign_models(model))


def repack_model(holder: Any) -> None:
    """As transformers has loaded it. Raises Unsupported before it changes anything."""
    require(bodies_in(holder), "it is quantized")
    form = Format(_settings_of(holder) or {"quant_method": vars(holder).get("quantization_method", "another library")})
    paths = [path for path, module in holder.named_modules() if _is_foreign_layer(module, form)]
    require(paths, "it has no quantized layer that we know")
    for path in paths:
        parent = holder.get_submodule(path.rpartition(".")[0])
        require(type(parent).__module__.startswith(LIBRARIES), f"{path} is inside an adapter")
        _check_loaded(holder.get_submodule(path), path, form)
    for path in paths:
        module = holder.get_submodule(path)
        tensors, form_here = _tensors_of(module), copy.copy(form)
        if form.method == GPTQ:  # its library may have raised them already
            form_here.has_lowered_zero_points = module.qzero_format() == 1
        device = tensors[form.names[0]].device
        weights = form_here.read(tensors, module.out_features, module.in_features, device)
        _replace(holder, path, QuantizedLinear(weights, _bias_of(tensors.get("bias"), holder.dtype)))
    if decompressing := vars(holder).pop("ct_decompress_hook", None):
        decompressing.remove()
    _adopt(holder, form, len(paths))


def _is_foreign_layer(module: nn.Module, form: Format) -> bool:
    return "quantization_scheme" in vars(module) if form.method == COMPRESSED else hasattr(module, "qweight")


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in {**module._parameters, **module._buffers}.items() if tensor is not None}


def _check_loaded(module: Any, path: str, form: Format) -> None:
    tensors, kind = _tensors_of(module), type(module).__name__
    if form.method == COMPRESSED:
        require(type(module) is nn.Linear or kind == "CompressedLinear", f"{path} is a quantized {kind}")
        require(form.names[0] in tensors, "its weights have been decompressed; accelerate it before its first call")
    else:
        is_plain = kind in PLAIN_LAYERS and getattr(module, "linear_mode", None) != "inference"
        require(
            is_plain and not getattr(module, "adapter", None),
            f"{path} is a {kind} with a layout of its own; {_USE_CHECKPOINT}",
        )
    require(
        not (module._forward_hooks or module._forward_pre_hooks or "_hf_hook" in vars(module)), f"{path} has a hook"
    )
    require(not any(tensor.is_meta for tensor in tensors.values()), "some weights are not loaded")
    form.check(tensors, module.out_features, module.in_features)


def _bias_of(bias: Tensor | None, dtype: torch.dtype) -> nn.Parameter | None:
    return None if bias is None else nn.Parameter(bias.detach().to(dtype), requires_grad=False)


def _replace(model: nn.Module, path: str, module: nn.Module) -> None:
    holder, _, name = path.rpartition(".")
    modules = model.get_submodule(holder)._modules
    modules[name] = module.train(modules[name].training)


def _adopt(model: Any, form: Format, count: int) -> None:
    """From here on it is an ordinary model."""
    for name in MARKS:
        vars(model).pop(name, None)
    vars(model.config).pop("quantization_config", None)
    saving.bind_saving(model)
    say(f"{type(model).__name__} has {count} linear layers from {form.method}")


def repack_checkpoint(model: Any, stored: dict[str, Tensor], files: Sequence[Path]) -> RepackedCheckpoint | None:
    """None if it holds no quantized layer. It changes nothing yet."""
    if not any(name.endswith((".qweight", ".weight_packed", ".weight_scale")) for name in stored):
        return None
    try:
        beside, settings = files[0].with_name("config.json"), _settings_of(model)
        if not settings and beside.is_file():
            settings = json.loads(beside.read_bytes()).get("quantization_config")
        if not settings:
            raise Unsupported(
                "neither its configuration nor a config.json beside the files has a `quantization_config`"
            )
        require(bodies_in(model), "it holds no model of the fused route")
        return RepackedCheckpoint(model, Format(settings), stored)
    except Unsupported as reason:
        raise CompatError(
            f"{type(model).__name__} cannot load this checkpoint, because {reason}. Use `from_pretrained`."
        ) from None


class RepackedCheckpoint:
    """`paths` are the layers that it fills, and `rest` has the checkpoint's other tensors."""

    def __init__(self, model: Any, form: Format, stored: dict[str, Tensor]) -> None:
        self._model, self._form, self.rest = model, form, dict(stored)
        self._layers: dict[str, tuple[dict[str, Tensor], int, int]] = {}
        for path, module in model.named_modules():
            if f"{path}.{form.names[0]}" not in stored:
                continue
            require(is_one_of(module, guards.LINEARS), f"{path} is not a plain linear layer")
            names = [name for name in (*form.names, "bias") if f"{path}.{name}" in stored]
            tensors = {name: self.rest.pop(f"{path}.{name}") for name in names}
            require("bias" in tensors or module.bias is None, f"it has no {path}.bias")
            outputs, inputs = module.weight.shape[:: 1 if type(module) is nn.Linear else -1]
            form.check(tensors, outputs, inputs)
            self._layers[path] = tensors, outputs, inputs
        self.paths = tuple(self._layers)

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        for path, (tensors, outputs, inputs) in self._layers.items():
            weights = self._form.read(tensors, outputs, inputs, device)
            _replace(self._model, path, QuantizedLinear(weights, _bias_of(tensors.get("bias"), dtype)))
        _adopt(self._model, self._form, len(self._layers))
