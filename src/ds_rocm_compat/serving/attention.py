"""The engine's attention: any head count, rope scaling and sliding window, and prompts of any length."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .settings import Settings

KEYS = 5  # where an atom counts them


class Attention:
    """One serves all of a model's layers, as DeepSpeed's does."""

    kv_block_size = 64

    def __init__(self, model: Any, settings: Settings, kernels: Any) -> None:
        limits = model.engine_config.state_manager
        self.settings, self.kernels, self.scale = settings, kernels, model.head_size**-0.5
        shape = limits.max_ragged_batch_size, model.n_heads_q_local * model.head_size
        self.buffer = torch.empty(shape, dtype=model.activation_dtype.value, device="cuda")
        self.host_atoms = torch.empty(limits.max_ragged_sequence_count, 8, dtype=torch.int32, pin_memory=True)

    def build_atoms(self, batch: Any) -> None:
        """One for each text."""
        parts = batch.batch_metadata_buffer, batch.inflight_seq_descriptors, batch.kv_ptrs
        on_host = [part(on_device=False) for part in parts]
        count = self.kernels.build_atoms(self.host_atoms, *on_host, len(self.buffer), self.kv_block_size)
        # The host plans the attention of prompts.
        atoms = self.host_atoms[:count].to("cuda" if count == batch.current_tokens else "cpu", non_blocking=True)
        self.batch = (
            atoms,
            int(self.host_atoms[:count, KEYS].max()),
            parts[0](),
            parts[1](),
            batch.tokens_to_seq(),
            parts[2](),
        )
        self.output = self.buffer[: batch.current_tokens]

    def __call__(self, qkv: Tensor, cache: Tensor, *unused: object) -> Tensor:
        layer, settings = cache.storage_offset() // cache.numel(), self.settings  # the layers' caches are one tensor
        rotary = settings.frequencies[layer], settings.rotary_scale
        self.kernels.__store_and_attend__(
            self.output, qkv, cache, *rotary, self.scale, settings.windows[layer], *self.batch
        )
        return self.output
