"""What lies around a body in a causal language model: the embedding before it, and the head after it."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from ..hf.generation import INPUT_METHODS, has_library_method, library
from ..hf.interface import leaves_embeddings_unscaled
from ..hf.library_code import ReachedCode, runs_its_own_code
from ..unsupported import require
from . import guards, reader
from .families import Family
from .snapshot import TRAIL_BYTES, Snapshot
from .spec import Ends, Linear

_every_module = torch.nn.modules.module
_WATCHED = ("forward", "_compiled_call_impl", *INPUT_METHODS)


def is_causal_lm(family: Family, model: Any, body: Any) -> bool:
    is_its_class = (type(model).__module__, type(model).__name__) == (
        type(body).__module__,
        family.prefix + family.causal_lm,
    )
    return is_its_class and body in model._modules.values()


class HeadSnapshot:
    """Whether a causal language model only takes its body's result through its head. It keeps no module alive."""

    def __init__(self, kernels: ModuleType, snapshot: Snapshot, model: Any, body: Any) -> None:
        self._kernels, self._trail, self.of_body = kernels, bytearray(TRAIL_BYTES), snapshot
        self._code = code = ReachedCode("")
        family = snapshot.family
        embedding = body._modules.get(family.embedding)
        head = model._modules.get("lm_head")
        is_scaled = guards.is_unchanged(embedding, [f"{family.prefix}TextScaledWordEmbedding"], code)
        for name in INPUT_METHODS:
            code.watch(type(model), name)
            code.watch(library().GenerationMixin, name)
        code.watch(torch.nn.Embedding, "forward")
        code.watch(type(body), "__call__")
        self.is_plain = bool(
            not code.replaced_in(type(model))
            and runs_its_own_code(model)
            and all(has_library_method(model, name) for name in INPUT_METHODS)
            and not (body._forward_hooks or body._forward_pre_hooks)
            and not any(vars(module).get("_compiled_call_impl") for module in (model, body))
            and (guards.is_unchanged(head, ["Linear"], code) or guards.is_plain_quantized(head))
            and (family.embedding in snapshot.plain_embeddings or (is_scaled and embedding.max_norm is None))
            and (not family.position_embedding or family.position_embedding in snapshot.plain_embeddings)
            and (not family.embedding_dropout or snapshot.skips_dropout)
        )
        self._state = self._state_of(model, body)

    def is_current(self, model: Any, body: Any) -> bool:
        return self._state_of(model, body) == self._state and self.of_body.is_current(body)

    def _state_of(self, model: Any, body: Any) -> list[object]:
        state = [
            self._kernels.fingerprint_modules([model._modules.get("lm_head")], self._trail),
            self._code.functions(),
            vars(model.config).get("final_logit_softcapping"),
            len(_every_module._global_forward_hooks) + len(_every_module._global_forward_pre_hooks),
            *map(id, (type(model), type(body), *model._modules.values())),
        ]
        for module in (model, body):
            state += *map(id, map(vars(module).get, _WATCHED)), *module._forward_hooks, *module._forward_pre_hooks
        return state


def read_ends(snapshot: Snapshot, model: Any, body: Any) -> Ends:
    family, head = snapshot.family, model._modules["lm_head"]
    embedding = body._modules[family.embedding]
    table = reader.parameter(embedding, "weight")
    scale = 1.0 if family.embedding in snapshot.plain_embeddings else embedding._buffers["embed_scale"].to(table.dtype)
    if leaves_embeddings_unscaled(body):
        require(scale == 1, "its embeddings are scaled twice")
        scale = torch.tensor(body.config.hidden_size**0.5, dtype=table.dtype, device="cpu")
    final_norm = snapshot.final_norm_of(body)
    require(final_norm, "its final norm is not one that the kernels compute")
    positions = body._modules.get(family.position_embedding)
    return Ends(
        table=table,
        scale=float(scale),
        position_table=None if positions is None else reader.parameter(positions, "weight"),
        head=Linear([reader.read_matrix(head)], final_norm),
        soft_cap=(family.caps_logits and model.config.final_logit_softcapping) or 0,
    )
