"""Lets AutoTP split a model over GPUs only where a miniature, split the same way, gives the whole one's results."""

from __future__ import annotations

import contextlib
import copy
import gc
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...fixes.python.patching import shadowed
from ..gradients import input_without_backward
from ..injected import injection
from ..precision import allowed_difference, differences
from ..ranks import in_step
from ..unsupported import Unsupported, require
from . import miniature

ALLOWED_IN_FP32 = 1e-3
Initialise = Callable[[Any, Any], None]  # DeepSpeed's own start of an engine, for a model and its settings


@dataclass(frozen=True)
class Split:
    """A way to split a model."""

    blocks: frozenset[type] | None  # the classes that the trial ran. Any other stays whole; None splits them all
    with_own_heads: bool = False  # whether the configuration must count only this rank's heads

    def takes(self, block: nn.Module) -> bool:
        return self.blocks is None or type(block) in self.blocks


def split(model: Any, config: Any, way: Split, initialise: Initialise, prepare: Callable[[Any], None]) -> list[Any]:
    """Returns the blocks that it has split. `prepare` is given each of them just before."""
    blocks = []

    def replace_block(replace: Callable[..., Any], block: Any, *args: Any, **kwargs: Any) -> Any:
        if not way.takes(block):
            return block
        prepare(block)
        blocks.append(block)
        return replace(block, *args, **kwargs)

    with injection.replacing(replace_block), shadowed(config, replace_with_kernel_inject=False):
        initialise(model, config)
    if way.with_own_heads:
        _count_own_heads(model, config.tensor_parallel.tp_group)
    return blocks


def refuse_backward(blocks: list[Any]) -> None:
    """In inference, AutoTP's sums over the ranks are not part of the graph on every release."""
    for block in blocks:
        block.register_forward_pre_hook(input_without_backward)


def _count_own_heads(model: Any, group: Any) -> None:
    """Phi-3 cuts its packed projection by the configuration's head counts, and Gemma's cache is sized by them."""
    copies: dict[int, Any] = {}
    whole = copy.deepcopy(miniature.runnable_part(model).config, copies)  # others may hold the old one
    for module in model.modules():
        if "config" in vars(module):
            module.config = copies.get(id(module.config), module.config)
            vars(module).pop("_cache", None)  # an earlier `generate` left it, with room for every head
    config = getattr(whole, "text_config", None) or whole
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    own = len(range(torch.distributed.get_rank(group), kv_heads, torch.distributed.get_world_size(group)))
    config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    config.num_attention_heads, config.num_key_value_heads = own * heads // kv_heads, own


def checked_split(model: Any, config: Any, initialise: Initialise) -> Split:
    """Changes nothing. Raises Unsupported on every rank, with the reason, unless a way gives the right results."""
    if miniature.runnable_part(model) is None:
        require(config.injection_policy, "a split can be checked only for transformers' models; pass injection_policy")
        return Split(None)  # the app has said how
    dtype = miniature.dtype_for_trial(model, config.dtype)
    trial = copy.copy(config)
    vars(trial).update(dtype=dtype, checkpoint=None, keep_module_on_host=False)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[torch.cuda.current_device()]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _first_right_way(model, trial, initialise)
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def _first_right_way(model: Any, config: Any, initialise: Initialise) -> Split:
    group = config.tensor_parallel.tp_group

    def whole_results(with_depth: bool) -> tuple[bool, list[Tensor], frozenset[type]]:
        made, ran = miniature.miniature_of(model, config.dtype, with_depth), set()
        for module in made.modules():
            module.register_forward_pre_hook(lambda module, args: ran.add(type(module)))
        return with_depth, miniature.results_of(made), frozenset(ran)

    def try_split(with_own_heads: bool) -> Split:
        made, way = miniature.miniature_of(model, config.dtype, with_depth), Split(ran, with_own_heads)
        with contextlib.redirect_stdout(io.StringIO()):  # AutoTP prints its plan
            require(split(made, config, way, initialise, lambda block: None), "AutoTP finds nothing to split in it")
        # The median: where two experts nearly tie, rounding may send one token to the other.
        errors = [differences(*pair).median() for pair in zip(miniature.results_of(made), wanted)]
        error = float(torch.stack(errors).max())
        allowed = allowed_difference([config.dtype], ALLOWED_IN_FP32)
        require(error <= allowed, f"a miniature that AutoTP split differs from the whole one by {error:.2g}")
        return way

    with_depth, wanted, ran = _first_that_works(whole_results, (True, False), group, "a miniature of it does not run")
    way: Split = _first_that_works(try_split, (False, True), group, "AutoTP fails on a miniature of it")
    return way


def _first_that_works(attempt: Callable[[bool], Any], choices: tuple[bool, ...], group: Any, failure: str) -> Any:
    reasons = []
    for choice in choices:
        try:
            with in_step(group):
                return attempt(choice)
        except Unsupported as reason:
            reasons.append(str(reason))
        except Exception as error:
            reasons.append(f"{failure} ({' '.join(repr(error).split())[:200]})")
    raise Unsupported(reasons[0])
