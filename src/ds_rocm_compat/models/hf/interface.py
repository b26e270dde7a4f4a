"""The names and settings of a model's interface that differ between releases."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from ...system.stack import minor_of


def release() -> tuple[int, ...]:
    return minor_of(sys.modules["transformers"].__version__)


def attention_implementation(config: Any) -> str:
    return getattr(config, "_attn_implementation", None) or "eager"


@functools.lru_cache(maxsize=64)
def _parameter_names(method: Callable[..., Any]) -> tuple[str, ...]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return tuple(parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD)


def parameter_names(module: Any) -> tuple[str, ...]:
    """Of its `forward`."""
    return _parameter_names(type(module).forward)


def cache_name(body: Any) -> str:
    return "cache" if "cache" in parameter_names(body) else "past_key_values"


def looks_for_packing(past_tokens: int) -> bool:
    """Whether, given no mask, a body may take a break in its positions for the start of another sequence."""
    return not past_tokens or release() < (4, 57)


def make_output(output_class: Any, values: Sequence[Any]) -> Any:
    """As `output_class(*values)`, whose checks take as long as a dozen launches."""
    output = output_class.__new__(output_class)
    for name, value in itertools.zip_longest(output_class.__dataclass_fields__, values):
        vars(output)[name] = value
        if value is not None:
            OrderedDict.__setitem__(output, name, value)
    return output


def leaves_embeddings_unscaled(body: Any) -> bool:
    """Gemma 2 scaled them in its `forward`, until it got a module that does."""
    return type(body).__name__ == "Gemma2Model" and not hasattr(
        sys.modules[type(body).__module__], "Gemma2TextScaledWordEmbedding"
    )
