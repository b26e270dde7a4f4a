"""Lets DeepSpeed replace a model's blocks with its layers only where they are shown to be equal.

Without it: wrong results for many settings, with padding, beams or threads, and with transformers 4.53 and later.
"""

from __future__ import annotations

import contextvars
import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import torch

from ... import hook
from ...messages import CompatError, say, warn
from ..ranks import in_step
from ..unsupported import Unsupported, require
from . import layer, proof
from .families import LayerFamily, blocks_of, corrections, layer_family_of, require_known_settings
from .presharded import Shards

UPSTREAM = "deepspeed.module_inject.replace_module"
IMPORTERS = (UPSTREAM, "deepspeed", "deepspeed.module_inject", "deepspeed.inference.engine")
_replace_block: contextvars.ContextVar[Callable[..., Any] | None] = contextvars.ContextVar("replace", default=None)


class Proved(NamedTuple):
    family: LayerFamily
    body: Any
    manners: layer.Manners


def apply(module: ModuleType) -> None:
    replace_layers, replace_module = module.replace_transformer_layer, module.replace_module

    @functools.wraps(replace_module)
    def replace_some(model: Any, orig_class: Any, replace_fn: Any, *args: Any, **kwargs: Any) -> Any:
        ours = _replace_block.get()
        return replace_module(
            model, orig_class, functools.partial(ours, replace_fn) if ours else replace_fn, *args, **kwargs
        )

    @functools.wraps(replace_layers)
    def replace_proved(
        orig_layer_impl: Any, model: Any, checkpoint_dict: Any, config: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """For a program that calls it without the engine."""
        if not config.replace_with_kernel_inject or kwargs.get("training_mode"):
            return replace_layers(orig_layer_impl, model, checkpoint_dict, config, *args, **kwargs)
        if checkpoint_dict is not None:
            raise CompatError("Give the checkpoint to deepspeed.init_inference, which checks what it loads.")
        try:
            inject(model, config, proved_body(model, config, will_load=False), is_presharded=False)
        except Unsupported as reason:
            if config.save_mp_checkpoint_path:
                raise needs_layers(reason) from None
            warn(f"{type(model).__name__} is left as it is, because {reason}")
        return model

    vars(module)["replace_module"] = replace_some
    for name in IMPORTERS:  # which have the original already if we were imported late
        if getattr(sys.modules.get(name), "replace_transformer_layer", None) is replace_layers:
            vars(sys.modules[name])["replace_transformer_layer"] = replace_proved


@contextmanager
def replacing(replace_block: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, `replace_block` is given DeepSpeed's function that replaces one block, and its arguments."""
    _require_fix()
    token = _replace_block.set(replace_block)
    try:
        yield
    finally:
        _replace_block.reset(token)


def _require_fix() -> None:
    if advice := hook.failures.get("injected-layers"):
        raise CompatError(advice)


def needs_layers(reason: Unsupported) -> CompatError:
    return CompatError(f"This kind of checkpoint is for DeepSpeed's layers, which the model cannot get: {reason}.")


def proved_body(model: Any, config: Any, will_load: bool) -> Proved:
    """Changes nothing. Raises Unsupported on every rank, with the reason, unless it can get DeepSpeed's layers."""
    _require_fix()
    with in_step(config.tensor_parallel.tp_group if config.tensor_parallel.tp_size > 1 else None):
        return _proved_on_this_rank(model, config, will_load)


def _proved_on_this_rank(model: Any, config: Any, will_load: bool) -> Proved:
    require(torch.cuda.is_available(), "torch sees no GPU; run `ds-rocm-compat doctor`")
    found = [(family, module) for module in model.modules() if (family := layer_family_of(module))]
    require(len(found) == 1, "it holds several models" if found else "DeepSpeed's layers are not proved for its family")
    family, body = found[0]
    require(will_load or not any(weight.is_meta for weight in body.parameters()), "it has no weights yet")

    def inject_miniature(miniature: Any, dtype: torch.dtype, manners: layer.Manners) -> None:
        options = ("enable_cuda_graph", "use_triton", "transposed_mode", "set_empty_params")
        on_one_gpu = type(config)(
            dtype=dtype, replace_with_kernel_inject=True, **{name: getattr(config, name) for name in options}
        )
        _replace_blocks(miniature, on_one_gpu, Proved(family, miniature, manners))

    try:
        require_known_settings(family, body.config, config.tensor_parallel.tp_size)
        proof.require_blocks_as_configured(family, body)
        return Proved(family, body, proof.prove(family, body, config.dtype or body.dtype, inject_miniature))
    except Unsupported:
        raise
    except Exception as error:
        versions = " with ".join(f"{name} {sys.modules[name].__version__}" for name in ("deepspeed", "transformers"))
        cause = str(error) if isinstance(error, CompatError) else f"{versions}: {error!r}"
        raise Unsupported(f"a trial of DeepSpeed's layers failed ({cause})") from error


def inject(model: Any, config: Any, proved: Proved, is_presharded: bool) -> None:
    shards = Shards(config) if is_presharded else None
    if shards:
        shards.load_all_but(model, blocks_of(proved.family, proved.body))
    _replace_blocks(model, config, proved, shards)
    proved.body.register_forward_pre_hook(_refuse_attentions, with_kwargs=True)
    refuse_saving(model, [proved.body])
    say(f"{type(proved.body).__name__} gets DeepSpeed's layers")


def _replace_blocks(model: Any, config: Any, proved: Proved, shards: Shards | None = None) -> None:
    upstream: Any = sys.modules[UPSTREAM]
    family, body, manners = proved
    kinds = {id(block): type(block) for block in blocks_of(family, body)}
    paths = {id(module): path for path, module in model.named_modules()}
    waiting = list(kinds)
    layers: list[Any] = []

    def replace_block(
        replace: Callable[..., Any], block: Any, policy: Any, _: int = 0, *args: Any, **kwargs: Any
    ) -> Any:
        if not waiting or id(block) != waiting[0]:
            return block
        # A copy, as DeepSpeed transposes the weights in place, under whoever else holds them.
        source = copy.deepcopy(block).to_empty(device="cuda") if shards else copy.deepcopy(block)
        layers.append(replace(source, policy, len(layers), *args, **kwargs))
        vars(layers[-1].config).update(corrections(family, body.config))
        if shards:
            shards.load_layer(layers[-1], paths[waiting[0]])
        waiting.pop(0)
        return layers[-1]

    # DeepSpeed keeps these two from the last model that it saw.
    upstream.container_g = None
    sys.modules["deepspeed.module_inject.policy"].TransformerPolicy.hf_model_config = body.config
    try:
        with replacing(replace_block):
            inspect.unwrap(upstream.replace_transformer_layer)(None, model, None, config, body.config)
    finally:
        upstream.container_g = None
    require(not waiting, "this DeepSpeed has no layer for its blocks")
    for index, (made, kind) in enumerate(zip(layers, kinds.values())):
        layer.adapt(made, kind, index, manners)


def refuse_saving(model: Any, changed: list[Any]) -> None:
    """By every part of the model that holds one of the `changed` modules."""
    for module in model.modules():
        if hasattr(module, "save_pretrained") and not set(changed).isdisjoint(module.modules()):
            module.save_pretrained = _refuse_to_save


def _refuse_attentions(body: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """transformers 5 does not tell the blocks."""
    if kwargs.get("output_attentions") or (kwargs.get("output_attentions") is None and body.config.output_attentions):
        raise layer.refuse("output_attentions")


def _refuse_to_save(*args: Any, **kwargs: Any) -> None:
    raise CompatError(
        "DeepSpeed has rearranged this model's weights, and transformers could not load them again. "
        "Call save_pretrained before init_inference."
    )
