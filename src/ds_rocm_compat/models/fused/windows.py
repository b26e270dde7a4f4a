"""How many keys a token sees in each layer of a model with sliding windows."""

from __future__ import annotations

import copy
import math
from typing import Any, NamedTuple

import torch

from ..hf.interface import attention_implementation, cache_name
from .families import Family


class Windows(NamedTuple):
    sizes: list[int]  # by layer; 0 for all
    longest_sequence: float = math.inf  # beyond it, we cannot tell what the model does


def windows_of(family: Family, body: Any) -> Windows:
    config = body.config
    window, layers = getattr(config, "sliding_window", None), config.num_hidden_layers
    if not window or family.position_embedding:
        return Windows([0] * layers)
    if family.has_layer_types or hasattr(body, "has_sliding_layers"):
        return Windows([window * (kind == "sliding_attention") for kind in config.layer_types])
    # Releases differ in whether they apply the setting, and by one key in how they count. So ask this one.
    if attention_implementation(config) in ("eager", "sdpa"):
        padded, unpadded = (_keys_seen(family, body, window + 2, first) for first in (0, 1))
        if padded == unpadded:
            return Windows([padded] * layers)
    return Windows([0] * layers, longest_sequence=window)


class _MaskMade(Exception):
    pass


class _Listener(torch.nn.Module):  # type: ignore[misc]
    def forward(self, hidden_states: Any, attention_mask: Any = None, **others: Any) -> None:
        raise _MaskMade(attention_mask)


def _keys_seen(family: Family, body: Any, past_tokens: int, first_of_mask: int) -> int:
    """Has the body make the mask for one more token, on the CPU and with no weights. 0 if it has no window."""
    import transformers

    shadow = copy.copy(body)
    shadow.training = False
    shadow._modules = {**body._modules, family.blocks: torch.nn.ModuleList([_Listener()])}
    if "rotary_emb" in body._modules:
        shadow._modules["rotary_emb"] = lambda *arguments, **settings: None
    keys, mask = torch.zeros(1, 1, past_tokens, 1, device="cpu"), torch.ones(1, past_tokens + 1, device="cpu").long()
    mask[0, 0] = first_of_mask
    past: Any = ((keys, keys),)
    if hasattr(transformers, "DynamicCache"):
        past = transformers.DynamicCache()
        past.update(keys, keys, 0)
    call = {"inputs_embeds": keys[0, :, :1], "attention_mask": mask, cache_name(body): past, "use_cache": True}
    try:
        type(body).forward(shadow, **call, output_hidden_states=False, output_attentions=False)
    except _MaskMade as made:
        (rows,) = made.args
    if rows is None:
        return 0
    row = rows[0, 0, 0, 1 : past_tokens + 1]
    seen = int((row if row.dtype == torch.bool else row == 0).sum())
    return seen if seen < past_tokens else 0
