"""Calls our mends when the modules that they mend are imported.

This runs at the start of every interpreter, so it imports nothing that Python has not loaded anyway.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# A watched module, and ours whose `mend` takes it.
MENDS = {
    "op_builder.builder": "adapter.builders",
    "deepspeed.ops.op_builder.builder": "adapter.builders",
    "deepspeed.inference.engine": "models.engine",
    "deepspeed.runtime.hybrid_engine": "models.hybrid",
    "deepspeed.module_inject.replace_module": "models.injection",
    "deepspeed.ops.transformer.inference.op_binding.base": "models.pickling",
    "deepspeed.ops.op_builder.cpu.no_impl": "adapter.no_gpu",
    "op_builder.cpu.no_impl": "adapter.no_gpu",
    "deepspeed.ops.transformer.inference.op_binding.residual_add": "adapter.residual_add",
    "deepspeed.elasticity.utils": "adapter.elastic",
    "deepspeed.env_report": "adapter.env_report",
    "torch._inductor.runtime.triton_helpers": "adapter.inductor",
}


ON = ("", "1", "true", "t", "yes", "y", "on", "enable", "enabled")
OFF = ("0", "false", "f", "no", "n", "off", "disable", "disabled", "none")


def setting(variable: str) -> str:
    return os.environ.get(variable, "").strip().strip("'\"").lower()


def is_on(variable: str) -> bool:
    return setting(variable) not in OFF


def is_enabled() -> bool:
    return is_on("DS_ROCM_COMPAT")


def is_active() -> bool:
    """Whether this process has imported a ROCm torch, and wants us."""
    return is_enabled() and bool(getattr(sys.modules.get("torch.version"), "hip", None))


def is_armed() -> bool:
    return _Finder in sys.meta_path


def arm() -> None:
    if is_armed() or not is_enabled():
        return
    sys.meta_path.insert(0, _Finder)
    for name in MENDS:
        if name in sys.modules:
            _mend(name, sys.modules[name])


def _mend(name: str, module: "ModuleType") -> None:
    # Each watched module has imported torch if there is one. Under pip's build isolation there is not.
    if is_active():
        __import__(f"{__package__}.{MENDS[name]}", fromlist=["mend"]).mend(module)


class _Finder:
    searching: "set[str]" = set()

    @classmethod
    def find_spec(cls, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in MENDS or name in cls.searching:
            return None
        from importlib.util import find_spec

        cls.searching.add(name)
        try:
            spec = find_spec(name) if target is None else None  # a reload keeps its loader
        finally:
            cls.searching.discard(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        _mend(module.__name__, module)
