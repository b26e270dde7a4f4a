"""Applies each fix to Python code when the module that it fixes is imported.

This runs at the start of every interpreter, so it imports nothing that Python has not loaded anyway.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# By id: our module, and the modules that its `apply` takes. That returns None, or why the fix is not needed.
_BINDINGS = "deepspeed.ops.transformer.inference.op_binding"
PYTHON_FIXES = {
    "rocm-builder": ("builders.routing", "deepspeed.ops.op_builder.builder", "op_builder.builder"),
    "no-gpu-error": ("builders.no_gpu", "deepspeed.ops.op_builder.cpu.no_impl", "op_builder.cpu.no_impl"),
    "op-report": ("builders.env_report", "deepspeed.env_report"),
    "inference-engine": ("models.engines.inference", "deepspeed.inference.engine"),
    "injected-layers": ("models.injected.injection", "deepspeed.module_inject.replace_module"),
    "layer-pickling": ("models.injected.pickling", f"{_BINDINGS}.base"),
    "hybrid-engine": ("models.engines.hybrid", "deepspeed.runtime.hybrid_engine"),
    "v2-engine": ("serving.engine", "deepspeed.inference.v2.engine_factory"),
    "llama-residual": ("fixes.python.residual_add", f"{_BINDINGS}.residual_add"),
    "fused-adam-steps": ("fixes.python.fused_adam", "deepspeed.ops.adam.fused_adam"),
    "cpu-optimizers": (
        "fixes.python.cpu_optimizers",
        *(f"deepspeed.ops.{name}.cpu_{name}" for name in ("adam", "adagrad", "lion")),
    ),
    "elastic-imports": ("fixes.python.elastic", "deepspeed.elasticity.utils"),
    "inductor-without-gpu": ("fixes.python.inductor", "torch._inductor.runtime.triton_helpers"),
}
WATCHED = {watched: fix for fix, (_, *modules) in PYTHON_FIXES.items() for watched in modules}
outcomes: "dict[str, str | None]" = {}
failures: "dict[str, str]" = {}  # advice, by the id of a fix that could not be applied

ON = ("", "1", "true", "t", "yes", "y", "on", "enable", "enabled")
OFF = ("0", "false", "f", "no", "n", "off", "disable", "disabled", "none")


def setting(variable: str) -> str:
    return os.environ.get(variable, "").strip().strip("'\"").lower()


def is_on(variable: str) -> bool:
    return setting(variable) not in OFF


def is_enabled() -> bool:
    return sys.platform == "linux" and is_on("DS_ROCM_COMPAT")


def is_active() -> bool:
    """Whether this process has imported a ROCm torch, and wants us."""
    return is_enabled() and bool(getattr(sys.modules.get("torch.version"), "hip", None))


def is_armed() -> bool:
    return _Finder in sys.meta_path


def arm() -> None:
    if is_armed() or not is_enabled():
        return
    sys.meta_path.insert(0, _Finder)
    for name in WATCHED:
        if name in sys.modules:
            _apply(name, sys.modules[name])


def _apply(name: str, module: "ModuleType") -> None:
    # Each watched module has imported torch if there is one. Under pip's build isolation there is not.
    if not is_active():
        return
    fix = WATCHED[name]
    try:
        outcomes[fix] = _ours(PYTHON_FIXES[fix][0]).apply(module)
    except Exception as error:  # the import goes on, for programs that do not need this fix
        failures[fix] = _ours("fixes.python.failures").close(fix, module, error)


def _ours(name: str) -> "Any":
    return __import__(f"{__package__}.{name}", fromlist=["*"])


class _Finder:
    searching: "set[str]" = set()

    @classmethod
    def find_spec(cls, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in WATCHED or name in cls.searching:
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
        _apply(module.__name__, module)
