"""`init_inference(checkpoint=...)`: every weight is loaded, or it raises."""

from __future__ import annotations

import json
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..messages import CompatError

Slot = tuple[dict[str, Any], str]  # a module's parameters or buffers, and a name among them


def files_of(config: Any) -> list[Path] | None:
    """None if the checkpoint is one that DeepSpeed wrote for its own layers."""
    try:
        given = config.checkpoint
        described = given if isinstance(given, dict) else json.loads(Path(given).read_text(encoding="utf-8-sig"))
        kind, files = described["type"].strip().lower(), described["checkpoints"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise CompatError(
            f"checkpoint must be a dict or a JSON file with `type` and `checkpoints` ({error!r})."
        ) from None
    if kind not in ("ds_model", "bloom"):
        raise CompatError(f"DeepSpeed cannot load a checkpoint of type {described['type']!r} here. Use `ds_model`.")
    if isinstance(files, dict) or described.get("parallelization", "pp") != "pp":
        return None
    return [Path(described.get("base_dir", config.base_dir) or "", name) for name in files]


def _read(file: Path) -> dict[str, Tensor]:
    try:
        if file.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return dict(load_file(file))
        return dict(torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file)))
    except Exception as error:
        raise CompatError(f"Cannot read the checkpoint {file}: {error}") from error


def match(model: Any, files: list[Path]) -> list[tuple[list[Slot], Tensor]]:
    """Each stored tensor, and where it goes. The model is not changed."""
    stored = {name: tensor for file in files for name, tensor in _read(file).items()}
    # transformers saves a model with or without its head, and so with or without this prefix.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    stored = {name.removeprefix(prefix): tensor for name, tensor in stored.items()} | stored
    places: dict[int, dict[str, Slot]] = defaultdict(dict)  # tied weights have several
    for path, module in model.named_modules(remove_duplicate=False):
        for holder in (module._parameters, module._buffers):
            for name, tensor in holder.items():
                if tensor is not None and name not in module._non_persistent_buffers_set:
                    places[id(tensor)][f"{path}.{name}".lstrip(".")] = holder, name
    matches = []
    for slots in places.values():
        first, (holder, name) = next(iter(slots.items()))
        tensor = next(
            (stored[key] for path in slots for key in (path, path.removeprefix(prefix)) if key in stored), None
        )
        if tensor is None and (isinstance(holder[name], nn.Parameter) or holder[name].is_meta):
            raise CompatError(f"The checkpoint has no {first}. Name all of its files in `checkpoints`.")
        if tensor is not None and tensor.shape != getattr(holder[name], "ds_shape", holder[name].shape):
            raise CompatError(
                f"The checkpoint's {first} is {list(tensor.shape)}, and the model's {list(holder[name].shape)}."
            )
        matches += [(list(slots.values()), tensor)] if tensor is not None else []
    return matches


def load(matches: list[tuple[list[Slot], Tensor]], dtype: torch.dtype | None) -> None:
    for slots, tensor in matches:
        old = slots[0][0][slots[0][1]]
        is_weight = isinstance(old, nn.Parameter)
        # Where it can, it stays a mapping of the file until the engine moves it, or a part of it, to the GPU.
        new = tensor.to("cpu" if old.is_meta else old.device, (dtype or old.dtype) if is_weight else tensor.dtype)
        new = nn.Parameter(new, old.requires_grad) if is_weight else new
        for holder, name in slots:
            holder[name] = new
