"""Loads what `save_mp_checkpoint_path` wrote: the weights of DeepSpeed's layers, in a set of files for each rank."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ...messages import CompatError
from .. import checkpoint

GATED_SILU = 4  # of DeepSpeed's activations


def _matrices_in(name: str, layer_config: Any) -> int:
    """Those that lie side by side in one weight are each split by themselves."""
    if "attn_qkv" in name:
        return 1 if layer_config.bigscience_bloom else 3  # BLOOM keeps each head's parts together
    return 2 if name.endswith(("inter_w", "inter_b")) and layer_config.mlp_act_func_type == GATED_SILU else 1


class Shards:
    def __init__(self, config: Any) -> None:
        described, folder = checkpoint.description(config)
        files = described["checkpoints"]
        by_rank, shared = (files["tp"], files.get("non_tp", [])) if isinstance(files, dict) else (files, [])
        count = described.get("mp_size", described.get("tp_size", len(by_rank)))
        common = checkpoint.read_all(folder / name for name in shared)
        self.ranks = [
            common | checkpoint.read_all(folder / name for name in by_rank[rank::count]) for rank in range(count)
        ]
        self.parallel = config.tensor_parallel

    def load_all_but(self, model: nn.Module, blocks: list[nn.Module]) -> None:
        """The embeddings, the last norm and the head, which every rank holds whole."""
        paths = tuple(f"{path}." for path, module in model.named_modules() if module in blocks)
        stored = {name: tensor for name, tensor in self.ranks[0].items() if not name.startswith(paths)}
        checkpoint.load(checkpoint.match(model, stored, leaving_out=paths))

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def load_layer(self, layer: Any, path: str) -> None:
        for name, weight in layer.named_parameters():
            parts: list[Any] = [stored.get(f"{path}.{name}") for stored in self.ranks]
            if not all(torch.is_tensor(part) and part.is_floating_point() for part in parts):
                raise CompatError(f"The checkpoint lacks {path}.{name}, or holds it quantized.")
            packed = _matrices_in(name, layer.config)
            weight.copy_(self._own_part(parts, weight.shape, packed, f"{path}.{name}"))

    def _own_part(self, parts: list[Any], shape: torch.Size, packed: int, name: str) -> Tensor:
        """Also where another number of ranks wrote them."""
        size = self.parallel.tp_size
        rank = torch.distributed.get_rank(self.parallel.tp_group) if size > 1 else 0
        if parts[0].shape == shape:
            return parts[rank if len(parts) >= size else 0]
        dims = [dim for dim, (stored, own) in enumerate(zip(parts[0].shape, shape)) if stored != own]
        count, rest = divmod(shape[dims[0]] * size, parts[0].shape[dims[0]])
        if len(dims) > 1 or rest or len(parts) % count:
            raise CompatError(f"The checkpoint's {name} is {list(parts[0].shape)}, and the model's {list(shape)}.")
        parts = parts[:count]  # any further ranks held copies of these
        matrices = [torch.cat(pieces, dims[0]) for pieces in zip(*(part.chunk(packed, dims[0]) for part in parts))]
        return torch.cat([matrix.chunk(size, dims[0])[rank] for matrix in matrices], dims[0])
