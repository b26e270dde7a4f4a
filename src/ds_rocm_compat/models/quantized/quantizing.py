"""Quantizes a model, one block at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...messages import CompatError, say
from ..fused import bodies_in, family_of, guards, reader
from ..fused.families import NO_KNOWN_FAMILY, Family, LinearAt, require_readable
from ..fused.integer_weights import RUN
from ..fused.quantized_linear import QuantizedLinear
from ..hf.library_code import is_one_of, runs_its_own_code
from ..hf.twins import is_transformers_model
from ..unsupported import Unsupported, require
from . import saving
from .probe import Probe
from .rounding import round_weights


def activation_dtype(model: nn.Module) -> torch.dtype:
    own = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), None)
    return torch.float16 if own == torch.float16 else torch.bfloat16


def require_quantizable(model: nn.Module, will_load: bool = False) -> None:
    try:
        require(bodies_in(model), NO_KNOWN_FAMILY)
        require(will_load or not any(weight.is_meta for weight in model.parameters()), "some weights are not loaded")
        for family, body in _bodies(model):
            _require_known_blocks(family, body)
    except Unsupported as reason:
        raise CompatError(f"{type(model).__name__} cannot be quantized, because {reason}.") from None


def _bodies(model: nn.Module) -> list[tuple[Family, Any]]:
    return [(family, body) for body in bodies_in(model) if (family := family_of(body))]


def _linear_paths(family: Family) -> Iterator[tuple[int, str]]:
    for place, step in enumerate(family.steps):
        yield from ((place, path) for path in (step.paths.split() if isinstance(step, LinearAt) else ()))


def _require_known_blocks(family: Family, body: Any) -> None:
    require_readable(family)
    try:
        for index, block in enumerate(body._modules[family.blocks]):
            for _, path in _linear_paths(family):
                module = reader.part(block, path)
                require(
                    _is_plain_linear(module) or type(module) is QuantizedLinear,
                    f"{family.blocks}.{index}.{path} is not a plain linear layer; merge its adapter or remove its hook",
                )
            reader.read_layer(family, body.config, block)
    except (AttributeError, LookupError, TypeError) as error:
        raise Unsupported(f"its modules are not laid out as transformers makes them ({error!r})") from None


def _is_plain_linear(module: Any) -> bool:
    return is_one_of(module, guards.LINEARS) and runs_its_own_code(module) and "weight" in module._parameters


def _holders_of_untied_heads(model: nn.Module, body: Any) -> list[Any]:
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    return [
        holder
        for holder in model.modules()
        if is_transformers_model(holder)
        and body in holder._modules.values()
        and _is_plain_linear(head := holder._modules.get("lm_head"))
        and uses[id(head.weight)] == 1
        and not (head.weight.is_meta and holder.config.tie_word_embeddings)
    ]


def quantize(
    model: nn.Module, bits: int, device: torch.device, load: Callable[[nn.Module], None] = lambda _: None
) -> None:
    """The blocks end up on `device`. `load` fills a module just before it is needed."""
    quantizer = _Quantizer(bits, activation_dtype(model), device, load)
    with torch.no_grad(), torch.autocast("cuda", enabled=False):
        for family, body in _bodies(model):
            quantizer.quantize_body(family, body, _holders_of_untied_heads(model, body))
    saving.bind_saving(model)
    say(
        f"{type(model).__name__}: "
        + ", and ".join(f"{count} linear layers {fate}" for fate, count in quantizer.fates.items())
    )


class _Quantizer:
    def __init__(self, bits: int, dtype: torch.dtype, device: torch.device, load: Callable[[nn.Module], None]) -> None:
        self._bits, self._dtype, self._device, self._load = bits, dtype, device, load
        self.fates: Counter[str] = Counter()

    def quantize_body(self, family: Family, body: Any, head_holders: list[Any]) -> None:
        final_norm = body._modules.get(family.final_norm)
        self._load(nn.ModuleList([*map(body._modules.get, family.embeddings), final_norm]))
        probe = Probe(family, body, self._device)
        for block in body._modules[family.blocks]:
            self._load(block)
            mean_squares = probe.pass_through(reader.read_layer(family, body.config, block.to(self._device)))
            for place, path in _linear_paths(family):
                holder, _, name = path.rpartition(".")
                self._replace(reader.part(block, holder), name, mean_squares[place])
        for holder in head_holders:
            self._load(holder.lm_head)
            is_known = is_one_of(final_norm, guards.norm_classes(family))
            norm = reader.read_norm(family, final_norm.to(self._device)) if is_known else None
            self._replace(holder, "lm_head", probe.at_the_head(norm))

    def _replace(self, holder: nn.Module, name: str, mean_squares: Tensor) -> None:
        module = holder._modules[name]
        weight = reader.read_matrix(module).weight
        if not isinstance(weight, Tensor):
            self.fates["were quantized already"] += 1
        elif weight.shape[1] % RUN or weight.shape[1] != len(mean_squares):
            self.fates[f"stay as they are, because their inputs are not a multiple of {RUN}"] += 1
        else:
            weights = round_weights(weight, self._bits, self._dtype, mean_squares)
            holder._modules[name] = QuantizedLinear(weights, module.bias).train(module.training)
            self.fates[f"now have {self._bits}-bit weights"] += 1
