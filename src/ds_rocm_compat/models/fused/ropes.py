"""Where a body's rotary embeddings come from."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..hf.interface import parameter_names
from ..hf.library_code import ReachedCode
from ..unsupported import require
from .families import Family
from .guards import is_unchanged
from .reader import part
from .spec import Angles, Frequencies, Rope

FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # each angle is a position times a frequency, at any length


class BodyRope(NamedTuple):
    """A module of the body. Unless it is fixed, we call it for its angles."""

    name: str
    layer_type: str  # for a module that serves several
    is_fixed: bool

    def at(self, body: Any, hidden: Tensor, positions: Tensor, length: int, autocast: torch.dtype | None) -> Rope:
        if self.is_fixed and positions.dtype == torch.int64:
            return self.frequencies(body, positions)
        module = getattr(body, self.name)
        return Angles(*(module(hidden, positions, self.layer_type) if self.layer_type else module(hidden, positions)))

    def frequencies(self, body: Any, positions: Tensor) -> Frequencies:
        """Of one that is fixed."""
        module, prefix = body._modules[self.name], self.layer_type and f"{self.layer_type}_"
        return Frequencies(module._buffers[f"{prefix}inv_freq"], vars(module)[f"{prefix}attention_scaling"], positions)


class BlockRope(NamedTuple):
    """Older releases have a module in each block. They agree, but dynamic ones have a state to keep up."""

    family: Family

    def modules(self, body: Any) -> list[Any]:
        return [part(block, self.family.attention).rotary_emb for block in body._modules[self.family.blocks]]

    def at(self, body: Any, hidden: Tensor, positions: Tensor, length: int, autocast: torch.dtype | None) -> Rope:
        modules, hidden = self.modules(body), hidden.to(autocast or hidden.dtype)
        takes_positions = "position_ids" in parameter_names(modules[0])
        for module in modules if "Dynamic" in type(modules[0]).__name__ else modules[:1]:
            angles = module(hidden, positions) if takes_positions else module(hidden, seq_len=length)
        return Angles(*(angles if takes_positions else (table.flatten(0, -2)[positions] for table in angles)))


def read_ropes(family: Family, body: Any, code: ReachedCode) -> tuple[list[BodyRope | BlockRope], list[int]]:
    """The body's ropes, and which of them each layer takes."""
    layers = len(body._modules[family.blocks])
    if family.position_embedding:
        return [], [0] * layers
    if not hasattr(body, "rotary_emb"):
        first, *others = BlockRope(family).modules(body)
        require(all(_agree(first, other) for other in others), "its blocks have different rotary embeddings")
        return [BlockRope(family)], [0] * layers
    if hasattr(body, "rotary_emb_local"):  # Gemma 3, in transformers 4
        by_layer = [
            ("rotary_emb_local" if kind == "sliding_attention" else "rotary_emb", "")
            for kind in body.config.layer_types
        ]
    elif family.prefix == "Gemma3":
        by_layer = [("rotary_emb", kind) for kind in body.config.layer_types]
    else:
        by_layer = [("rotary_emb", "")] * layers
    places = sorted(set(by_layer))
    return [_body_rope(family, body, *place, code) for place in places], list(map(places.index, by_layer))


def _body_rope(family: Family, body: Any, name: str, layer_type: str, code: ReachedCode) -> BodyRope:
    module = body._modules.get(name)
    if not is_unchanged(module, [f"{family.prefix}RotaryEmbedding"], code):
        return BodyRope(name, layer_type, is_fixed=False)
    kind = vars(module).get("rope_type")
    has_buffer = f"{layer_type}_inv_freq".lstrip("_") in module._buffers
    return BodyRope(
        name, layer_type, has_buffer and (kind[layer_type] if isinstance(kind, dict) else kind) in FIXED_ROPES
    )


def _agree(first: Any, other: Any) -> bool:
    def settings(module: Any) -> dict[str, Any]:
        return {name: value for name, value in vars(module).items() if type(value) in (int, float)}

    buffers = zip(first.buffers(), other.buffers())
    are_equal = all(one.is_meta or (one.device == two.device and one.equal(two)) for one, two in buffers)
    return type(first) is type(other) and settings(first) == settings(other) and are_equal
