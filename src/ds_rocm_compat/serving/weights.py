"""Reads a model's files for the engine, as `from_pretrained` would."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..fixes.python.patching import replace
from ..messages import CompatError, say
from ..models import checkpoint
from .settings import first_of

EMBEDDINGS = ("embed_tokens.weight", "word_embeddings.weight", "wte.weight")
# In the order in which transformers looks for them.
FILE_NAMES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def mend(reader_class: Any, policies: Any) -> None:
    replace(reader_class, _fetch_checkpoint_files=_choose_files_and_dtype, parameters=_weights)
    replace(policies.ContainerMap, map_param=_skipping_spare_heads(policies.ContainerMap.map_param))


def _choose_files_and_dtype(reader: Any) -> list[Path]:
    files = _files(str(reader.model_name_or_path), reader.model_config, reader.auth_token)
    _settle_dtype(reader.model_config, files[0])
    return files


def _files(source: str, config: Any, token: str | None) -> list[Path]:
    """From a folder or from the Hub."""
    from transformers.utils.hub import cached_file, get_checkpoint_shard_files

    named = getattr(config, "transformers_weights", None)
    for name in [named] if named else FILE_NAMES:
        if path := cached_file(source, name, token=token, _raise_exceptions_for_missing_entries=False):
            is_index = name.endswith(".index.json")
            return list(map(Path, get_checkpoint_shard_files(source, path, token=token)[0] if is_index else [path]))
    raise CompatError(f"{source} has no weights. It needs one of {named or ', '.join(FILE_NAMES)}.")


def _settle_dtype(config: Any, file: Path) -> None:
    """The engine computes in 16 bits, and goes by the configuration, which `serialize` stores too."""
    parts = [part for part in (config, getattr(config, "text_config", None)) if part is not None]
    dtype = next(filter(None, (first_of(part, "dtype", "torch_dtype") for part in parts)), None)
    if dtype is None:
        dtype = next((tensor.dtype for tensor in checkpoint.read(file).values() if tensor.dim() == 2), None)
    if dtype not in (torch.float16, torch.bfloat16):
        say(f"the inference-v2 engine serves this checkpoint of {str(dtype).removeprefix('torch.')} in bfloat16")
        dtype = torch.bfloat16
    for part in parts:
        setattr(part, "dtype" if "dtype" in vars(part) else "torch_dtype", dtype)


def _weights(reader: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """With a tied head, which the files leave out."""
    embedding, has_head = None, False
    for path in reader._all_ckpt_paths:
        for name, weight in checkpoint.read(path).items():
            embedding = weight if name.endswith(EMBEDDINGS) else embedding
            has_head = has_head or name == "lm_head.weight"
            if not re.search(checkpoint.OLD_BUFFERS, name):
                yield name, weight
    if not has_head and embedding is not None and getattr(reader.model_config, "tie_word_embeddings", False):
        yield "lm_head.weight", embedding


def _skipping_spare_heads(map_param: Any) -> Any:
    @functools.wraps(map_param)
    def map_or_skip(containers: Any, name: str, weight: torch.Tensor) -> None:
        try:
            map_param(containers, name, weight)
        except (ValueError, IndexError) as error:
            roots = {"lm_head", *(prefix.partition(".")[0] for prefix in containers._transformer_prefixes)}
            if name.partition(".")[0] in roots or checkpoint.is_in_a_block(name):
                raise CompatError(f"The checkpoint has {name}, for which the engine's model has no place.") from error
            checkpoint.say_skipped([name])

    return map_or_skip
