"""Serves DeepSpeed's setup.py: `DS_BUILD_*` ops come out of the same pipeline and cache as JIT ones."""

from __future__ import annotations

import copy
import functools
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from ..build.pipeline import obtain_all
from ..messages import CompatError
from ..ops import facts_of
from .describe import is_built_by_us
from .loading import OwnBuilder, request_ahead_of_time
from .support import why_unsupported

REQUEST = "ds_rocm_compat_request"  # an attribute of our extensions


@functools.cache
def in_setup() -> bool:
    """Decided as the first builder is imported: setup.py takes the top-level one first, and `deepspeed` only later."""
    return "deepspeed" not in sys.modules and "setuptools" in sys.modules


def _is_on(variable: str) -> bool:
    value = os.environ.get(variable, "").strip()
    return value.isdecimal() and int(value) > 0


def keep_gpu_builders() -> None:
    """With no GPU in sight, DeepSpeed would pick its CPU accelerator and drop the requested ops."""
    if any(_is_on(name) for name in os.environ if name.startswith("DS_BUILD_") and name != "DS_BUILD_STRING"):
        os.environ.setdefault("DS_ACCELERATOR", "cuda")


def why_not_prebuilt(builder: Any) -> str | None:
    """setup.py skips an incompatible op in silence, even one that was asked for by name."""
    reason = why_unsupported(builder.name)
    if reason and _is_on(builder.BUILD_VAR):
        raise CompatError(f"{reason} Unset {builder.BUILD_VAR} to install without it.")
    if not reason and not is_built_by_us(builder) and not _is_on(builder.BUILD_VAR):
        return f"{builder.name} is untested on ROCm, and is prebuilt only with {builder.BUILD_VAR}=1."
    return reason


def extension(builder: Any) -> Any:
    from setuptools import Extension
    from torch.utils.cpp_extension import BuildExtension

    if BuildExtension.build_extensions is not _build_extensions:
        _build_extensions.original = BuildExtension.build_extensions  # type: ignore[attr-defined]
        BuildExtension.build_extensions = _build_extensions
    return _stand_for(builder, Extension("", sources=[]))


def _stand_for(builder: Any, extension: Any) -> Any:
    setattr(extension, REQUEST, request := request_ahead_of_time(builder))
    extension.name = request.op.import_name
    return extension


def _build_extensions(command: Any) -> None:
    everything = command.extensions
    for item in [item for item in everything if hasattr(item, REQUEST)]:
        if companion := facts_of(getattr(item, REQUEST).op.name).companion:
            everything.append(_stand_for(OwnBuilder(companion), copy.copy(item)))
    ours = [item for item in everything if hasattr(item, REQUEST)]
    for item, library in zip(ours, obtain_all([getattr(item, REQUEST) for item in ours])):
        target = Path(command.get_ext_fullpath(item.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        # An editable install copies it into the source tree, which has no folder for some ops.
        Path(*item.name.split(".")[:-1]).mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # a running job may have it mapped
        shutil.copy(library, target)
    command.extensions = [item for item in everything if not hasattr(item, REQUEST)]
    if command.extensions:
        _build_extensions.original(command)  # type: ignore[attr-defined]
    command.extensions = everything
