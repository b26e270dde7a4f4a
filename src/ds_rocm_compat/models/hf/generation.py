"""What the loop of `generate` asks of a model, in each release of transformers from 4.52 on."""

from __future__ import annotations

import inspect
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .interface import release
from .library_code import is_library_code

FIRST_RELEASE = (4, 52)
# Between them, these make each token's inputs.
INPUT_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_OTHER_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


def library() -> Any:
    return sys.modules["transformers.generation.utils"]


def loop_method(model: Any) -> str:
    """The method that must be replaced on this model to give it another loop, if any can be."""
    if not hasattr(type(model), "_sample") or release() < FIRST_RELEASE:
        return ""
    return (
        "generate" if hasattr(library(), "GENERATION_MODES_MAPPING") else "_sample"
    )  # which is then looked up on the class


def has_library_method(model: Any, name: str) -> bool:
    methods = [vars(base)[name] for base in type(model).__mro__ if name in vars(base)]
    return name not in vars(model) and all(map(is_library_code, methods))


def asks_only_for_tokens(model: Any, config: Any, model_kwargs: dict[str, Any]) -> bool:
    """And for one uncompiled `forward` each."""
    return bool(
        model_kwargs.get("use_cache")
        and not model.config.is_encoder_decoder
        and not any(getattr(config, name, None) for name in (*_OTHER_OUTPUTS, "prefill_chunk_size", "is_assistant"))
        and not model._valid_auto_compile_criteria(model_kwargs, config)
    )


class Forwards:
    """Calls the model's `forward` as transformers' own loop does. Each call gives the last token's logits."""

    def __init__(self, model: Any, config: Any, model_kwargs: dict[str, Any]) -> None:
        self._model, self._config, self._kwargs = model, config, model_kwargs
        parameters = inspect.signature(library().GenerationMixin.prepare_inputs_for_generation).parameters
        self._one_token = {"next_sequence_length": 1} if "next_sequence_length" in parameters else {}
        # Else a call that the model's own loop would not make might show.
        self.may_prepare_ahead = has_library_method(model, "prepare_inputs_for_generation")
        self.advances_positions = model_kwargs.get("position_ids") is None or hasattr(
            model, "_prepare_position_ids_for_generation"
        )

    def prefill(self, prompt: Tensor) -> Tensor:
        model = self._model
        if hasattr(model, "_prefill"):
            return self._logits_of(model._prefill(prompt, self._config, self._kwargs))
        self._kwargs = model._get_initial_cache_position(prompt.shape[1], prompt.device, self._kwargs)
        return self.run(self.prepare(prompt))

    def decoding(self) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = getattr(self._model, "_optimize_model_for_decode", nullcontext)()
        return context

    def prepare(self, sequences: Tensor) -> dict[str, Any]:
        inputs: dict[str, Any] = self._model.prepare_inputs_for_generation(sequences, **self._one_token, **self._kwargs)
        return inputs

    def run(self, inputs: dict[str, Any]) -> Tensor:
        return self._logits_of(self._model(**inputs, return_dict=True))

    def skip(self, count: int) -> None:
        """Counts tokens that reached the cache in another way."""
        kwargs = self._kwargs
        if (mask := kwargs.get("attention_mask")) is not None:
            kwargs["attention_mask"] = torch.cat([mask, mask.new_ones(len(mask), count)], -1)
        if (positions := kwargs.get("position_ids")) is not None:
            steps = torch.arange(1, count + 1, dtype=positions.dtype, device=positions.device)
            kwargs["position_ids"] = torch.cat([positions, positions[..., -1:] + steps], -1)
        if kwargs.get("cache_position") is not None:
            kwargs["cache_position"] = kwargs["cache_position"] + count

    def result(self, sequences: Tensor) -> Any:
        if not self._config.return_dict_in_generate:
            return sequences
        output_class = library().GenerateDecoderOnlyOutput
        field = "cache" if "cache" in output_class.__dataclass_fields__ else "past_key_values"
        cache = next((self._kwargs[name] for name in library().ALL_CACHE_NAMES if name in self._kwargs), None)
        return output_class(sequences=sequences, **{field: cache})

    def _logits_of(self, outputs: Any) -> Tensor:
        self._kwargs = self._model._update_model_kwargs_for_generation(outputs, self._kwargs, is_encoder_decoder=False)
        return outputs.logits[:, -1]
