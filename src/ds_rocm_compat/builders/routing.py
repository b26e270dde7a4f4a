"""Builds DeepSpeed's ops from a private copy of the sources, for the right GPUs, and asks no CUDA questions.

Builders of other projects keep the original methods.

Without it: `CUDA_HOME does not exist`, `cannot find -lcurand`, `not supported on ROCm`, or code for the wrong GPU.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .. import hook
from ..messages import CompatError, warn
from ..ops import facts_of
from ..system.stack import minor_of, probe
from ..system.toolchain import Toolchain, find_rocm
from . import loading, prebuild
from .describe import is_built_by_us, is_deepspeeds
from .support import why_unsupported

NEEDED = ("load", "jit_load", "builder", "deepspeed_src_path")


def apply(module: ModuleType) -> None:
    base: Any = getattr(module, "OpBuilder", None)
    # ColossalAI and others have a top-level `op_builder` of their own.
    if not (module.__name__.startswith("deepspeed.") or hasattr(base, "deepspeed_src_path")):
        return
    for name in NEEDED:  # `_route` passes over a name that a class lacks
        getattr(base, name)
    _point_out_unclear_switches()
    if prebuild.in_setup():
        prebuild.keep_gpu_builders()
    # Up to 0.18, a machine with no ROCm folder counts as CUDA, whatever torch says.
    base.is_rocm_pytorch = staticmethod(lambda: True)
    for cls in (base, module.CUDAOpBuilder):
        if "installed_rocm_version" in vars(cls):
            cls.installed_rocm_version = staticmethod(_rocm_version)
        _route(cls, "jit_load", lambda builder, verbose=True: loading.load(builder, use_prebuilt=False))
        _route(cls, "load", lambda builder, verbose=True: loading.load(builder, use_prebuilt=True))
        _route(cls, "builder", prebuild.extension)
        _route(cls, "hipify_extension", lambda builder: None, is_deepspeeds)  # it would write into the source tree
    _route_compatibility(base)
    base.__init_subclass__ = classmethod(_route_compatibility)


@functools.cache
def _point_out_unclear_switches() -> None:
    for variable in ("DS_ROCM_COMPAT", "DS_ROCM_COMPAT_FUSED"):
        if hook.setting(variable) not in (*hook.ON, *hook.OFF):
            warn(f"{variable} is {hook.setting(variable)[:40]!r}, which leaves it on. Set it to 0 to turn it off")


def _route(cls: type, name: str, ours: Callable[..., Any], applies: Callable[[Any], bool] = is_built_by_us) -> None:
    """The original stays reachable, as the method's `__wrapped__`."""
    original = vars(cls).get(name)
    if original is None:
        return

    @functools.wraps(original)
    def method(builder: Any, *args: Any, **kwargs: Any) -> Any:
        return (ours if applies(builder) else original)(builder, *args, **kwargs)

    setattr(cls, name, method)


def _route_compatibility(cls: Any) -> None:
    _route(cls, "is_compatible", _is_compatible, is_deepspeeds)
    for subclass in cls.__subclasses__():
        _route_compatibility(subclass)


def _rocm_version() -> tuple[int, ...]:
    try:
        return find_rocm(probe().torch_hip).hip_version[:2]
    except CompatError:
        return minor_of(probe().torch_hip)


def _is_compatible(builder: Any, verbose: bool = False) -> bool:
    in_setup = prebuild.in_setup()
    reason = prebuild.why_not_prebuilt(builder) if in_setup else why_unsupported(builder.name) or _no_compiler(builder)
    builder.error_log = reason
    if reason and verbose:
        builder.warning(reason)
    return not reason


def _no_compiler(builder: Any) -> str | None:
    """It is not missed if the op is already built."""
    try:
        Toolchain.find(probe().torch_hip, facts_of(builder.name).on_gpu)
        return None
    except CompatError as error:
        reason = str(error)
    try:
        request = is_built_by_us(builder) and loading.request_of(builder, ())
    except CompatError as error:
        return str(error)
    return None if request and (loading.prebuilt(request) or request.cached()) else reason
