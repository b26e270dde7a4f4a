"""Makes the hybrid engine generate with the model's own modules, and by the fused route where that fits.

Without it: NaN under ZeRO-3, wrong beams, and weights that `initialize` has reshaped.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any

from ...fixes.python.patching import replace
from ...messages import warn
from .. import fused

ZERO_HOOKS = ("deepspeed.runtime.zero", "deepspeed.utils.nvtx")  # the second wraps some of them


def apply(module: ModuleType) -> None:
    engine_class = module.DeepSpeedHybridEngine
    create = engine_class.create_inference_module

    @functools.wraps(create)
    def create_inference_module(engine: Any) -> None:
        settings, model = engine._config.hybrid_engine, engine.module
        if settings.inference_tp_size > 1:
            warn("the hybrid engine generates with the whole model on each GPU, whatever inference_tp_size says")
            settings.inference_tp_size = 1
        # Unless they are pinned, ZeRO-3 gathers each module's weights only while it runs.
        if fused.is_enabled() and (engine.gather_all_layers or not engine.Z3_enabled):
            fused.fuse(model, announce=False)  # it is in training mode until it generates
        create(engine)
        if hasattr(model, "generate"):
            engine._generate = functools.partial(_generate, engine, model.generate)
            model.generate = engine.generate

    replace(
        engine_class,
        create_inference_module=create_inference_module,
        populate_all_inference_policies=lambda engine: setattr(engine, "inference_policies", {}),
    )


def _generate(engine: Any, generate: Any, *args: Any, **kwargs: Any) -> Any:
    with _without_zero_hooks(engine.module) if engine.Z3_enabled and engine.gather_all_layers else nullcontext():
        return generate(*args, **kwargs)


@contextmanager
def _without_zero_hooks(model: Any) -> Iterator[None]:
    """The engine has gathered every weight. These would part them again after each module."""
    tables = [
        (table, table.copy()) for part in model.modules() for table in (part._forward_pre_hooks, part._forward_hooks)
    ]
    for table, hooks in tables:
        for handle, hook in hooks.items():
            if getattr(hook, "__module__", "").startswith(ZERO_HOOKS):
                del table[handle]
    try:
        yield
    finally:
        for table, hooks in tables:
            added = {handle: hook for handle, hook in table.items() if handle not in hooks}
            table.clear()
            table.update(hooks | added)
