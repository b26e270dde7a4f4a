"""What we know of a body's modules, for as long as they and their code do not change."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch.nn.functional as F

from ..hf.interface import attention_implementation
from ..hf.library_code import ReachedCode
from ..unsupported import Unsupported
from . import guards, reader
from .decoder import Decoder
from .families import Family
from .ropes import BodyRope, read_ropes
from .spec import Layer, Norm
from .windows import windows_of

TRAIL_BYTES = 320  # for each module; see csrc/decoder/fingerprint.h
ROPE_MODULES = ("rotary_emb", "rotary_emb_local")
# Other libraries replace these with equal ones, so a change only has the self-check run again.
TORCH_FUNCTIONS = ("gelu", "layer_norm", "linear", "scaled_dot_product_attention", "silu", "softmax")
SCALARS = (bool, int, float, str)


class Snapshot:
    """Either `decoder` is set, or `rejection` says why not. It keeps no module and no weight alive."""

    def __init__(self, kernels: ModuleType, family: Family, body: Any) -> None:
        self._kernels, self.family = kernels, family
        self._code = code = ReachedCode(attention_implementation(body.config))
        self._watched = [family.blocks, family.final_norm, *family.embeddings, family.embedding_dropout, *ROPE_MODULES]
        self.decoder: Decoder | None = None
        self.rejection, self.design = "", 0
        try:
            self._read(body)
        except Unsupported as error:
            self.rejection = str(error)
        except (AttributeError, LookupError, TypeError) as error:
            self.rejection = f"its modules are not laid out as transformers makes them ({error!r})"
        modules = [module for child in self._children(body) if child is not None for module in child.modules()]
        for name in TORCH_FUNCTIONS:
            code.watch(F, name)
        self._body_methods = [
            name for name in code.names - {"forward"} if inspect.isfunction(getattr(type(body), name, None))
        ]
        self._trail = bytearray(TRAIL_BYTES * len(modules))
        self._state = self._state_of(body)
        self._config = {name: [*value] if type(value) is list else value for name, value in vars(body.config).items()}
        # While these live, no new setting can take the address of an old one.
        self._settings = [
            value
            for module in modules
            for value in vars(module).values()
            if type(value) in SCALARS or inspect.isfunction(value)
        ]
        if self.decoder:
            # All that a self-check depends on, but for the weights.
            self.design = hash(
                (
                    self.decoder.formats,
                    self.decoder.dtype,
                    self.decoder.device,
                    *map(repr, self._state[1]),
                    *self._scalars(body),
                )
            )

    def _read(self, body: Any) -> None:
        family = self.family
        guards.require_known_body(family, body, self._code)
        self._windows, self.longest_sequence = windows_of(family, body)
        self.ropes, self._rope_indices = read_ropes(family, body, self._code)
        dropout = body._modules.get(family.embedding_dropout)
        self.skips_dropout = guards.is_unchanged(dropout, ["Dropout"], self._code) and not dropout.training
        self.plain_embeddings = {
            name for name in family.embeddings if guards.is_plain_embedding(body._modules.get(name), self._code)
        }
        self.supports_prompts = guards.attends_plainly(family, body)
        # We call a rotary module that is not fixed, whatever becomes of it. It may change at every token.
        unfixed = {rope.name for rope in self.ropes if isinstance(rope, BodyRope) and not rope.is_fixed}
        self._watched = [name for name in self._watched if name not in unfixed]
        self.decoder = Decoder(self._kernels, *self.spec_of(body))

    def spec_of(self, body: Any) -> tuple[list[Layer], Norm | None]:
        return reader.read_layers(self.family, body, self._windows, self._rope_indices), self.final_norm_of(body)

    def final_norm_of(self, body: Any) -> Norm | None:
        """None if the model's own module must compute it."""
        module = body._modules.get(self.family.final_norm)
        if guards.is_unchanged(module, guards.norm_classes(self.family), self._code):
            with contextlib.suppress(Unsupported):
                return reader.read_norm(self.family, module)
        return None

    def _scalars(self, body: Any) -> Iterator[tuple[str, object]]:
        """The settings that the model's code reads. A dynamic rotary module changes its own as the sequence grows."""
        blocks = body._modules[self.family.blocks]
        holders = [module for path, module in blocks.named_modules() if not path.endswith("rotary_emb")]
        for state in map(vars, (body.config, *holders)):
            yield from (
                (name, value) for name, value in state.items() if name in self._code.names and type(value) in SCALARS
            )

    def _children(self, body: Any) -> list[Any]:
        return [*map(body._modules.get, self._watched)]

    def _state_of(self, body: Any) -> tuple[int, list[object], list[int]]:
        shadowing = [*map(id, map(vars(body).get, self._body_methods))]
        return self._kernels.fingerprint_modules(self._children(body), self._trail), self._code.functions(), shadowing

    def is_current(self, body: Any) -> bool:
        return self._state_of(body) == self._state and vars(body.config) == self._config
