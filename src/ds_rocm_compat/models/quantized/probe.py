"""Takes random tokens through a body, a block at a time, to learn which inputs of each linear layer are large.

That follows mostly from the weights, so no real text is needed, and attention can do without its rotary embedding.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..fused import reference
from ..fused.families import Family
from ..fused.spec import Attention, Layer, Linear, Norm

SEQUENCES, TOKENS = 4, 128


class Probe:
    def __init__(self, family: Family, body: Any, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)
        table, positions = (body._modules.get(name) for name in family.embeddings)
        if isinstance(table, nn.Embedding):
            tokens = torch.randint(len(table.weight), (SEQUENCES, TOKENS), generator=generator, device="cpu")
            self._stream = table.forward(tokens.to(table.weight.device)).to(device, torch.float32)
        else:  # an app brings its own embeddings
            self._stream = torch.randn(
                SEQUENCES, TOKENS, body.config.hidden_size, generator=generator, device="cpu"
            ).to(device)
        if isinstance(positions, nn.Embedding):
            self._stream[:, : len(positions.weight)] += positions.weight[:TOKENS].to(device)

    def pass_through(self, layer: Layer) -> dict[int, Tensor]:
        """The mean square of each input, by the place of each linear step."""
        found, x = {}, self._stream
        for place, step in enumerate(layer):
            if isinstance(step, Linear):
                found[place] = _mean_squares(step.norm, x)
            x = reference.branch_result([step], x, _attend)
            if step.adds_to_residual:
                x = self._stream = self._stream + x
        return found

    def at_the_head(self, final_norm: Norm | None) -> Tensor:
        return _mean_squares(final_norm, self._stream)


def _mean_squares(norm: Norm | None, x: Tensor) -> Tensor:
    return reference.normed(norm, x).square().mean((0, 1))


def _attend(step: Attention, qkv: Tensor) -> Tensor:
    return reference.attended(step, *reference.heads_of(step, qkv, None), None)
