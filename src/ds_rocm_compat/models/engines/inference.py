"""Chooses a model's route before the inference engine changes anything, and keeps the engine from harming it.

Without it: weights that are wiped, unset or wrongly converted, wrong splits, and errors that grow with the text.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from ...fixes.python.patching import nothing, replace, shadowed
from ...messages import CompatError, say, warn
from .. import checkpoint, fused, quantized
from ..hf import hub_kernels
from ..hf.twins import compute_meta_buffers
from ..injected import injection
from ..injected.families import layer_family_of
from ..precision import DTYPES
from ..ranks import is_parallel, lowest
from ..unsupported import Unsupported
from . import splitting
from .conversion import convert
from .miniature import blocks_in
from .placement import gpu_for, is_dispatched, placing

NEEDED = ("_apply_injection_policy", "_create_model_parallel_group")


def apply(module: ModuleType) -> None:
    engine_class = module.InferenceEngine
    initialise = engine_class.__init__
    for name in NEEDED:
        getattr(engine_class, name)

    @functools.wraps(initialise)
    def __init__(engine: Any, model: Any, config: Any) -> None:
        if config.dtype not in (None, torch.int8, *DTYPES):
            raise CompatError(
                f"DeepSpeed's inference does not work in {config.dtype}. Use float16, bfloat16, float32 or int8."
            )
        if not isinstance(model, torch.nn.Module):  # a pipeline of diffusers
            if config.dtype == torch.int8:
                raise CompatError(f"{type(model).__name__} cannot be quantized, because it is not a torch module.")
            initialise(engine, model, config)
            return
        _Start(engine, model, config, initialise).run()
        if hasattr(model, "generate"):  # the engine's own refuses beams and long prompts, for upstream's KV cache
            engine.generate = functools.partial(_generate, model)
        engine._stands_for_model = True

    # We convert the model ourselves, and BLOOM's own blocks need the mask that the engine would take away.
    replace(engine_class, __init__=__init__, _convert_to_dtype=nothing, remove_mask_prepare_for_bloom=nothing)
    engine_class.__getattr__, engine_class.__setattr__ = _get_attribute, _set_attribute


@functools.cache
def _suggest_kernels() -> None:
    say("this model would generate faster with `replace_with_kernel_inject=True`")


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    return model.generate(*args, **kwargs)


def _get_attribute(engine: Any, name: str) -> Any:
    """A pipeline that is given the engine asks it for the model's `device`, `generation_config` and more."""
    try:
        return torch.nn.Module.__getattr__(engine, name)
    except AttributeError:
        if name.startswith("__") or not vars(engine).get("_stands_for_model"):
            raise
    return getattr(engine.module, name)


def _set_attribute(engine: Any, name: str, value: Any) -> None:
    is_models = vars(engine).get("_stands_for_model") and name not in vars(engine) and name in vars(engine.module)
    if is_models and name != "forward":  # hooks wrap the forward of what they are given
        setattr(engine.module, name, value)
    else:
        torch.nn.Module.__setattr__(engine, name, value)


class _Start:
    """One call of `init_inference`."""

    def __init__(self, engine: Any, model: Any, config: Any, initialise: Callable[..., None]) -> None:
        self.engine, self.model, self.config, self.initialise = engine, model, config, initialise
        self.name = type(model).__name__
        self.is_presharded = bool(config.checkpoint) and checkpoint.files_of(config) is None
        self.needs_layers = self.is_presharded or bool(config.save_mp_checkpoint_path)
        self.unloaded: list[checkpoint.Match] = []
        self.dtype = quantized.activation_dtype(model) if config.dtype == torch.int8 else config.dtype
        self.is_repacked = False

    def run(self) -> None:
        model, config = self.model, self.config
        if why := self._why_kept():
            self._keep(why)
            return
        if config.dtype == torch.int8:
            self._require_quantizable()
        self._join_ranks()
        compute_meta_buffers(model)
        if config.checkpoint and not self.is_presharded:
            self._open_checkpoint()
        if config.dtype == torch.int8:
            self._quantize()
            return
        wants_kernels = config.replace_with_kernel_inject and not config.injection_policy
        wants_kernels |= self.is_repacked and self._can_fuse()
        if self.needs_layers and not wants_kernels:
            raise injection.needs_layers(Unsupported("replace_with_kernel_inject is off"))
        if wants_kernels and (self._take_fused_shards() or self._take_kernels()):
            return
        if not config.replace_with_kernel_inject and self._can_fuse():
            _suggest_kernels()
        if is_parallel(config):
            self._split()
        else:
            self._leave_whole()

    def _why_kept(self) -> str:
        """Layers that another library has quantized become ours, where the fused route is wanted."""
        model, config = self.model, self.config
        if is_dispatched(model):
            return "its parts have their own devices"
        if not quantized.has_foreign_layers(model):
            cannot_be_split = is_parallel(config) and config.dtype != torch.int8 and quantized.quantized_layers(model)
            return "it is quantized" if cannot_be_split else ""
        self.dtype = None
        wants_kernels, parts = (
            config.replace_with_kernel_inject or config.dtype == torch.int8,
            quantized.foreign_models(model),
        )
        if not (wants_kernels and len(parts) == 1 and self._can_fuse()) or config.checkpoint:
            return "it is quantized"
        try:
            quantized.repack_model(parts[0])
        except Unsupported as reason:
            return str(reason)
        self.is_repacked = True
        return ""

    def _require_quantizable(self) -> None:
        self._require_one_gpu("be quantized")
        if (bits := self.config.quant.weight.num_bits) not in (4, 8):
            raise CompatError(f"The weights can have 4 or 8 bits, and not {bits}.")
        quantized.require_quantizable(self.model, will_load=bool(self.config.checkpoint))

    def _require_one_gpu(self, in_order_to: str) -> None:
        if is_parallel(self.config) or self.needs_layers:
            raise CompatError(
                f"{self.name} cannot {in_order_to} with tensor parallelism, or with DeepSpeed's own checkpoints."
            )

    def _open_checkpoint(self) -> None:
        model, files = self.model, checkpoint.files_of(self.config) or []
        stored = checkpoint.read_all(files)
        if not (packed := quantized.repack_checkpoint(model, stored, files)):
            self.unloaded = checkpoint.match(model, stored)
            return
        self._require_one_gpu("load a quantized checkpoint")
        self.unloaded = checkpoint.match(model, packed.rest, leaving_out=tuple(f"{path}." for path in packed.paths))
        packed.load(gpu_for(model), self.dtype or model.dtype)
        self.is_repacked = True

    def _quantize(self) -> None:
        if not self.is_repacked:
            quantized.quantize(self.model, self.config.quant.weight.num_bits, gpu_for(self.model), self._load)
        if self._can_fuse():
            self._fuse()
        else:
            self._leave_whole()

    def _keep(self, why: str) -> None:
        if self.config.dtype == torch.int8 and not quantized.has_foreign_layers(self.model):
            raise CompatError(f"{self.name} cannot be quantized, because {why}.")
        if self.config.checkpoint or self.needs_layers:
            raise CompatError(f"{self.name} cannot load or write a checkpoint in init_inference, because {why}.")
        if self.config.replace_with_kernel_inject or self.config.dtype == torch.int8 or is_parallel(self.config):
            warn(f"{self.name} is left as it is, because {why}")
        self._leave_whole()

    def _join_ranks(self) -> None:
        """As the engine would, but before the trials. Without a group, layers would be split and never summed."""
        parallel = self.config.tensor_parallel
        if parallel.mpu:
            parallel.tp_group = parallel.mpu.get_model_parallel_group()
            parallel.tp_size = torch.distributed.get_world_size(parallel.tp_group)
        elif parallel.tp_size > 1:
            joined = SimpleNamespace()
            type(self.engine)._create_model_parallel_group(joined, self.config)
            parallel.tp_group = joined.mp_group

    def _can_fuse(self) -> bool:
        is_whole = not (is_parallel(self.config) or self.needs_layers)
        return is_whole and fused.is_enabled() and torch.cuda.is_available() and bool(fused.bodies_in(self.model))

    def _can_fuse_shards(self) -> bool:
        """All the ranks give the same answer. AutoTP does not split a Conv1D as our kernels would read it."""
        group, bodies = self.config.tensor_parallel.tp_group, fused.bodies_in(self.model)
        are_linear = all(family and not family.has_conv1d for family in map(fused.family_of, bodies))
        if not (is_parallel(self.config) and bodies and are_linear) or self.needs_layers:
            return False
        if not torch.cuda.is_available() or torch.distributed.get_rank(group) < 0:
            return False
        return bool(lowest(group, fused.is_enabled() and not any("forward" in vars(body) for body in bodies)))

    def _take_fused_shards(self) -> bool:
        if not self._can_fuse_shards():
            return False
        self._take_out_hub_kernels()
        if isinstance(self._way_to_split, str):
            return False
        self._split()
        fused.fuse(self.model, announce=not self.model.training, ranks=self.config.tensor_parallel.tp_group)
        return True

    def _take_out_hub_kernels(self) -> None:
        hub_kernels.take_out(self.model, lambda module: fused.family_of(module) or layer_family_of(module))

    def _fuse(self) -> None:
        self._take_out_hub_kernels()
        self._leave_whole()
        fused.fuse(self.model, announce=not self.model.training)  # XTTS calls `eval` only afterwards

    def _take_kernels(self) -> bool:
        """The fused route, or else DeepSpeed's layers."""
        model, config = self.model, self.config
        if self._can_fuse():
            self._fuse()
            return True
        self._take_out_hub_kernels()
        try:
            proved = injection.proved_body(model, config, will_load=bool(config.checkpoint))
        except Unsupported as reason:
            if self.needs_layers:
                raise injection.needs_layers(reason) from None
            outcome = "does not get DeepSpeed's layers" if is_parallel(config) else "is left as it is"
            warn(f"{self.name} {outcome}, because {reason}")
            return False
        self._convert_and_load()
        inject = functools.partial(injection.inject, model, config, proved, self.is_presharded)
        self._initialise(_apply_injection_policy=lambda *args: inject())
        return True

    @functools.cached_property
    def _way_to_split(self) -> splitting.Split | str:
        """Or why there is none."""
        try:
            return splitting.checked_split(self.model, self.config, self._initialise_another)
        except Unsupported as reason:
            return str(reason)

    def _split(self) -> None:
        model, config, way = self.model, self.config, self._way_to_split
        if isinstance(way, str):
            warn(f"each GPU holds all of {self.name}, because {way}")
            self._leave_whole()
            return
        # A block is loaded just before it is split, so that no rank ever holds them all.
        self._convert_and_load(but_for=[block for block in blocks_in(model) if way.takes(block)])
        with placing(model, config), shadowed(config, checkpoint=None), shadowed(model, to=self._load_and_move):
            blocks = splitting.split(model, config, way, functools.partial(self.initialise, self.engine), self._load)
        splitting.refuse_backward(blocks)
        injection.refuse_saving(model, blocks)
        say(f"{self.name} is split over {config.tensor_parallel.tp_size} GPUs")

    def _initialise_another(self, model: Any, config: Any) -> None:
        self.initialise(object.__new__(type(self.engine)), model, config)

    def _leave_whole(self) -> None:
        self._convert_and_load()
        self._initialise(_apply_injection_policy=nothing)

    def _initialise(self, **steps: Any) -> None:
        """With these settings, the engine changes no module but through `_apply_injection_policy`."""
        dtype = torch.float16 if self.config.dtype == torch.int8 else self.config.dtype  # it refuses int8
        settings = shadowed(self.config, replace_with_kernel_inject=True, injection_policy=None, dtype=dtype)
        with placing(self.model, self.config), settings, shadowed(self.engine, **steps):
            self.initialise(self.engine, self.model, self.config)

    def _convert_and_load(self, but_for: list[Any] | None = None) -> None:
        if self.dtype and not quantized.has_foreign_layers(self.model):
            convert(self.model, self.dtype)
        later, now = checkpoint.within(but_for or [], self.unloaded)
        checkpoint.load(now)
        self.unloaded = later

    def _load(self, module: Any) -> None:
        now, self.unloaded = checkpoint.within([module], self.unloaded)
        checkpoint.load(now)

    def _load_and_move(self, device: Any) -> None:
        """AutoTP may have passed over some blocks."""
        self._load(self.model)
        type(self.model).to(self.model, device)
