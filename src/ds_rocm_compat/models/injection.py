"""Lets DeepSpeed replace a model's blocks with its layers only where they are shown to be equal.

Without it: wrong results for many settings, with padding, beams or threads, and with transformers 4.53 and later.
"""

from __future__ import annotations

import contextvars
import copy
import functools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from ..messages import CompatError, say
from . import layer, proof
from .layer_families import LayerFamily, blocks_of, corrections, layer_family_of, require_known_settings
from .stack import Unsupported, require

UPSTREAM = "deepspeed.module_inject.replace_module"
IMPORTERS = (UPSTREAM, "deepspeed", "deepspeed.module_inject", "deepspeed.inference.engine")
# While we inject: takes DeepSpeed's function that replaces one block, and that function's arguments.
_replace_block: contextvars.ContextVar[Callable[..., Any] | None] = contextvars.ContextVar("replace", default=None)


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
        if not config.replace_with_kernel_inject or kwargs.get("training_mode"):
            return replace_layers(orig_layer_impl, model, checkpoint_dict, config, *args, **kwargs)
        parallel = config.tensor_parallel
        if parallel.mpu and parallel.tp_group is None:  # or the layers would be split, and never summed
            parallel.tp_group = parallel.mpu.get_model_parallel_group()
        try:
            with _agreed_among(parallel):
                family, body, manners = proved_body(model, config, will_load=checkpoint_dict is not None)
        except Unsupported as reason:
            if checkpoint_dict is not None or config.save_mp_checkpoint_path:
                raise needs_layers(reason) from None
            say(f"{type(model).__name__} is left as it is, because {reason}")
            return model
        _inject(model, family, body, config, manners, checkpoint_dict)
        _refuse_what_would_be_wrong(model, body)
        say(f"{type(body).__name__} gets DeepSpeed's layers")
        return model

    vars(module)["replace_module"] = replace_some
    for name in IMPORTERS:  # which have the original already if we were imported late
        if getattr(sys.modules.get(name), "replace_transformer_layer", None) is replace_layers:
            vars(sys.modules[name])["replace_transformer_layer"] = replace_proved


@contextmanager
def _agreed_among(parallel: Any) -> Iterator[None]:
    """If the trial fails on one rank it fails on all, which would else wait for that one's sums."""
    failures = 1
    try:
        yield
        failures = 0
    finally:
        if parallel.tp_size > 1 and torch.cuda.is_available():
            count = torch.tensor([failures], device="cuda")
            torch.distributed.all_reduce(count, group=parallel.tp_group)
            failures = int(count)
    require(not failures, "the trial of DeepSpeed's layers failed on another rank")


def needs_layers(reason: Unsupported) -> CompatError:
    return CompatError(f"This kind of checkpoint is for DeepSpeed's layers, which the model cannot get: {reason}.")


def proved_body(model: Any, config: Any, will_load: bool) -> tuple[LayerFamily, Any, layer.Manners]:
    """Changes nothing. Raises Unsupported, with the reason, unless the model can get DeepSpeed's layers."""
    require(torch.cuda.is_available(), "torch sees no GPU; run `ds-rocm-compat doctor`")
    found = [(family, module) for module in model.modules() if (family := layer_family_of(module))]
    require(len(found) == 1, "it holds several models" if found else "DeepSpeed's layers are not proved for its family")
    family, body = found[0]
    require(will_load or not any(weight.is_meta for weight in body.parameters()), "it has no weights yet")

    def inject(miniature: Any, dtype: torch.dtype, manners: layer.Manners) -> None:
        options = ("enable_cuda_graph", "use_triton", "transposed_mode", "set_empty_params")
        on_one_gpu = type(config)(
            dtype=dtype, replace_with_kernel_inject=True, **{name: getattr(config, name) for name in options}
        )
        _inject(miniature, family, miniature, on_one_gpu, manners)

    try:
        require_known_settings(family, body.config, config.tensor_parallel.tp_size)
        proof.require_blocks_as_configured(family, body)
        return family, body, proof.prove(family, body, config.dtype or body.dtype, inject)
    except Unsupported:
        raise
    except Exception as error:
        versions = " with ".join(f"{name} {sys.modules[name].__version__}" for name in ("deepspeed", "transformers"))
        cause = str(error) if isinstance(error, CompatError) else f"{versions}: {error!r}"
        raise Unsupported(f"a trial of DeepSpeed's layers failed ({cause})") from error


def _inject(
    model: Any, family: LayerFamily, body: Any, config: Any, manners: layer.Manners, checkpoint: Any = None
) -> None:
    upstream: Any = sys.modules[UPSTREAM]
    kinds = {id(block): type(block) for block in blocks_of(family, body)}
    waiting = list(kinds)
    layers: list[Any] = []

    def replace_block(
        replace: Callable[..., Any], block: Any, policy: Any, _: int = 0, *args: Any, **kwargs: Any
    ) -> Any:
        if not waiting or id(block) != waiting[0]:
            return block
        # A copy, as DeepSpeed transposes the weights in place, under whoever else holds them.
        layers.append(replace(copy.deepcopy(block), policy, len(layers), *args, **kwargs))
        waiting.pop(0)
        vars(layers[-1].config).update(corrections(family, body.config))
        for weight in layers[-1].parameters() if checkpoint else ():
            weight.data.fill_(math.nan if weight.dim() == 2 else 0)
        return layers[-1]

    # DeepSpeed keeps these two from the last model that it saw.
    upstream.container_g, sys.modules["deepspeed.module_inject.policy"].TransformerPolicy.hf_model_config = (
        None,
        body.config,
    )
    token = _replace_block.set(replace_block)
    try:
        upstream.replace_transformer_layer.__wrapped__(None, model, checkpoint, config, body.config)
    finally:
        _replace_block.reset(token)
        upstream.container_g = None
    require(not waiting, "this DeepSpeed has no layer for its blocks")
    if checkpoint and any(weight.isnan().any() for made in layers for weight in made.parameters()):
        raise CompatError("The checkpoint lacks some of the layers' weights.")
    for index, (made, kind) in enumerate(zip(layers, kinds.values())):
        layer.adapt(made, kind, index, manners)


def _refuse_what_would_be_wrong(model: Any, body: Any) -> None:
    body.register_forward_pre_hook(_refuse_attentions, with_kwargs=True)
    for module in model.modules():
        if hasattr(module, "save_pretrained") and any(part is body for part in module.modules()):
            module.save_pretrained = _refuse_to_save


def _refuse_attentions(body: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """transformers 5 does not tell the blocks."""
    if kwargs.get("output_attentions") or (kwargs.get("output_attentions") is None and body.config.output_attentions):
        raise layer.refuse("output_attentions")


def _refuse_to_save(*args: Any, **kwargs: Any) -> None:
    raise CompatError(
        "This model has DeepSpeed's layers, whose weights transformers could not load again. "
        "Call save_pretrained before init_inference."
    )
