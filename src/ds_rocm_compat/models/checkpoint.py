"""`init_inference(checkpoint=...)`: every weight is loaded, or it raises."""

from __future__ import annotations

import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..messages import CompatError, say

Slot = tuple[dict[str, Any], str]  # a module's parameters or buffers, and a name among them
Match = tuple[list[Slot], Tensor]  # a stored tensor, and where it goes. A tied weight has several places
# Buffers that older releases of transformers stored, and newer ones compute.
OLD_BUFFERS = r"(^|\.)(inv_freq|position_ids|masked_bias|causal_mask|(attn|attention)\.bias)$"


def description(config: Any) -> tuple[dict[str, Any], Path]:
    """And the folder that its files' names start from."""
    try:
        given = config.checkpoint
        described = given if isinstance(given, dict) else json.loads(Path(given).read_text(encoding="utf-8-sig"))
        kind, _ = described["type"].strip().lower(), described["checkpoints"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise CompatError(
            f"checkpoint must be a dict or a JSON file with `type` and `checkpoints` ({error!r})."
        ) from None
    if kind not in ("ds_model", "bloom"):
        raise CompatError(f"DeepSpeed cannot load a checkpoint of type {described['type']!r} here. Use `ds_model`.")
    return described, Path(described.get("base_dir", config.base_dir) or "")


def files_of(config: Any) -> list[Path] | None:
    """None if the checkpoint is one that DeepSpeed wrote for its own layers."""
    described, folder = description(config)
    if isinstance(described["checkpoints"], dict) or described.get("parallelization", "pp") != "pp":
        return None
    return [folder / name for name in described["checkpoints"]]


def read_all(files: Iterable[Path]) -> dict[str, Tensor]:
    return {name: tensor for file in files for name, tensor in read(file).items()}


def read(file: Path) -> dict[str, Tensor]:
    """Where it can, each tensor is a mapping of the file."""
    try:
        if file.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return dict(load_file(file))
        return dict(torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file)))
    except Exception as error:
        raise CompatError(f"Cannot read the checkpoint {file}: {error}") from error


def match(model: Any, stored: dict[str, Tensor], leaving_out: tuple[str, ...] = ()) -> list[Match]:
    """The model is not changed. `leaving_out` has the paths of modules that are loaded another way."""
    # transformers saves a model with or without its head, and so with or without this prefix.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    names = {name.removeprefix(prefix): name for name in stored} | {name: name for name in stored}
    places: dict[int, dict[str, Slot]] = defaultdict(dict)
    for path, module in model.named_modules(remove_duplicate=False):
        for holder in () if f"{path}.".startswith(leaving_out) else (module._parameters, module._buffers):
            for name, tensor in holder.items():
                if tensor is not None and name not in module._non_persistent_buffers_set:
                    places[id(tensor)][f"{path}.{name}".lstrip(".")] = holder, name
    matches, used = [], set()
    for slots in places.values():
        first, (holder, name) = next(iter(slots.items()))
        found = [names[key] for path in slots for key in (path, path.removeprefix(prefix)) if key in names]
        if found:
            _require_fit(first, stored[found[0]], holder[name])
            matches.append((list(slots.values()), stored[found[0]]))
            used.update(found)
        elif isinstance(holder[name], nn.Parameter) or holder[name].is_meta:
            raise CompatError(f"The checkpoint has no {first}. Name all of its files in `checkpoints`.")
    _require_spare([name for name in stored if name not in used], model, prefix)
    return matches


def _require_fit(name: str, stored: Tensor, own: Tensor) -> None:
    if stored.shape != getattr(own, "ds_shape", own.shape):
        raise CompatError(f"The checkpoint's {name} is {list(stored.shape)}, and the model's {list(own.shape)}.")
    if isinstance(own, nn.Parameter) and own.is_floating_point() and stored.element_size() == 1:
        raise CompatError(f"The checkpoint's {name} is quantized. Load the model with `from_pretrained`.")


def _require_spare(unused: list[str], model: Any, prefix: str) -> None:
    """A head that the model lacks changes none of its results, and nor does a buffer that it computes."""
    parts = [model, getattr(model, "base_model", model)]
    children = {name for part in parts for name, _ in part.named_children()} - {prefix[:-1]}
    buffers = {name.removeprefix(prefix) for name, _ in model.named_buffers(remove_duplicate=False)}
    ignored = "|".join([OLD_BUFFERS, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())])
    for name in unused:
        short = name.removeprefix(prefix)
        is_in_the_model = short.partition(".")[0] in children or is_in_a_block(short)
        if is_in_the_model and short not in buffers and not re.search(ignored, name):
            raise CompatError(f"The checkpoint has {name}, for which the model has no place. Check its configuration.")
    say_skipped(unused)


def is_in_a_block(name: str) -> bool:
    return bool(re.search(r"(^|\.)(h|layers?|blocks?)\.\d+\.", name))


def say_skipped(names: list[str]) -> None:
    if names:
        more = f" and {len(names) - 3} more" * (len(names) > 3)
        say(f"the model does not need the checkpoint's {', '.join(names[:3])}{more}")


def within(modules: list[nn.Module], matches: list[Match]) -> tuple[list[Match], list[Match]]:
    """Those that go into these modules, and the rest."""
    holders = {
        id(each) for module in modules for part in module.modules() for each in (part._parameters, part._buffers)
    }
    inside: list[Match] = []
    outside: list[Match] = []
    for slots, tensor in matches:
        (inside if id(slots[0][0]) in holders else outside).append((slots, tensor))
    return inside, outside


def load(matches: list[Match]) -> None:
    """Each tensor takes the dtype that the model has in its place."""
    for slots, tensor in matches:
        old = slots[0][0][slots[0][1]]
        # Where it can, it stays a mapping of the file until the engine moves it, or a part of it, to the GPU.
        new = tensor.to("cpu" if old.is_meta else old.device, old.dtype)
        new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
        for holder, name in slots:
            holder[name] = new
