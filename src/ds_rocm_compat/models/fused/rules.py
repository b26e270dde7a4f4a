"""Reads `generate`'s logits processors and stopping criteria as plain numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..hf.library_code import is_library_code
from ..unsupported import require

PENALTY, TEMPERATURE = "RepetitionPenaltyLogitsProcessor", "TemperatureLogitsWarper"
TOP_K, TOP_P, MIN_P = "TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper"
MIN_LENGTH, MIN_NEW_TOKENS = "MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor"
MAX_LENGTH, END_TOKENS = "MaxLengthCriteria", "EosTokenCriteria"
_FILTER = {"min_tokens_to_keep", "filter_value"}
# In the order that transformers applies them, with the settings that we follow. Any other must be unset.
SETTINGS = {
    PENALTY: {"penalty", "prompt_ignore_length"},
    MIN_LENGTH: {"min_length", "eos_token_id"},
    MIN_NEW_TOKENS: {"prompt_length_to_skip", "min_new_tokens", "eos_token_id"},
    TEMPERATURE: {"temperature"},
    TOP_K: {"top_k", *_FILTER},
    TOP_P: {"top_p", *_FILTER},
    MIN_P: {"min_p", *_FILTER},
    MAX_LENGTH: {"max_length", "max_position_embeddings"},
    END_TOKENS: {"eos_token_id"},
}
_MAY_BE_TENSORS = ("eos_token_id", "prompt_ignore_length")
_OTHER = "a logits processor or a stopping criterion is not one that the kernels follow"


@dataclass(frozen=True)
class Rules:
    """How each next token is chosen. Lengths count the prompt."""

    samples: bool = False
    penalty: float = 1
    first_penalised: Sequence[int] = ()  # for each sequence, the place of its first token that counts
    shortest: int = 0
    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    longest: float = math.inf
    end_tokens: Sequence[int] = ()
    padding: int = 0


def kind_of(rule: Any) -> str:
    """The name of a processor or a criterion whose code and settings we know, or else nothing."""
    kind = type(rule)
    is_known = kind.__module__.startswith("transformers.generation.") and kind.__name__ in SETTINGS
    if not is_known or not is_library_code(kind.__call__):
        return ""
    for name, value in vars(rule).items():
        is_plain = type(value) in (int, float) or (type(value) is Tensor and name in _MAY_BE_TENSORS)
        if value is not None and not (is_plain and name in SETTINGS[kind.__name__]):
            return ""
    state = vars(rule)
    return kind.__name__ if state.get("filter_value", -math.inf) == -math.inf and state.get("top_k", 1) > 0 else ""


def read_rules(processors: Sequence[Any], criteria: Sequence[Any], config: Any, batch: int) -> Rules:
    """Raises Unsupported unless they are some of `SETTINGS`, in that order."""
    kinds = [*map(kind_of, (*processors, *criteria))]
    require(kinds == [kind for kind in SETTINGS if kind in kinds], _OTHER)
    require(config.do_sample or {TEMPERATURE, TOP_K, TOP_P, MIN_P}.isdisjoint(kinds), _OTHER)
    states = dict(zip(kinds, map(vars, (*processors, *criteria))))
    require(all(state.get("min_tokens_to_keep", 1) == 1 for state in states.values()), _OTHER)
    settings = {name: value for state in states.values() for name, value in state.items() if value is not None}

    def end_tokens_of(kind: str) -> list[int]:
        return [*map(int, states[kind]["eos_token_id"].flatten().tolist())] if kind in states else []

    end_tokens = end_tokens_of(END_TOKENS)
    require(all(end_tokens_of(kind) == end_tokens for kind in (MIN_LENGTH, MIN_NEW_TOKENS) if kind in states), _OTHER)
    require(END_TOKENS not in states or config._pad_token_tensor is not None, _OTHER)
    ignored = torch.as_tensor(settings.get("prompt_ignore_length", 0), device="cpu")
    require(ignored.shape in ((), (batch,)) and ignored.min() >= 0, _OTHER)
    shortest = settings.get("prompt_length_to_skip", 0) + settings.get("min_new_tokens", 0)
    return Rules(
        samples=bool(config.do_sample),
        first_penalised=ignored.expand(batch).tolist() if ignored.any() else (),
        shortest=max(settings.get("min_length", 0), shortest),
        longest=settings.get("max_length", math.inf),
        end_tokens=end_tokens,
        padding=int(config._pad_token_tensor) if end_tokens else 0,
        **{name: settings[name] for name in settings.keys() & {"penalty", "temperature", "top_k", "top_p", "min_p"}},
    )
