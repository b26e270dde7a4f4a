"""Reads an op's sources and flags off its builder."""

from __future__ import annotations

import copy
import posixpath
import re
import sys
from pathlib import Path
from typing import Any

from ..ops import facts_of
from ..sources import CSRC, Op, read_with_headers
from ..system.stack import require_supported_deepspeed
from ..system.toolchain import words_of

PACKAGES = ("op_builder", "deepspeed.ops.op_builder")
# Flags that we set ourselves, that only cost time, or that belong to CUDA or to the link step.
_DROPPED = re.compile(r"-g$|-shared$|-std=|-[lL]|-DROCM_(VERSION|WAVEFRONT)_")
_OUTSIDE = "outside"


def is_deepspeeds(builder: Any) -> bool:
    """Whether this builds one of DeepSpeed's own ops. Other projects derive from its base classes too."""
    packages = {cls.__module__.rpartition(".")[0] for cls in type(builder).__mro__ if "NAME" in vars(cls)}
    if not facts_of(builder.name).on_gpu:
        packages = {package.removesuffix(".cpu") for package in packages}
    return not packages.isdisjoint(PACKAGES)


def is_built_by_us(builder: Any) -> bool:
    facts = facts_of(builder.name)
    return bool(facts.own_sources) or (is_deepspeeds(builder) and not facts.left_to_deepspeed)


def deepspeed_version(builder: Any) -> str:
    in_checkout = Path(builder.deepspeed_src_path("version.txt"))
    if in_checkout.is_file():
        return in_checkout.read_text().strip()
    return str(getattr(sys.modules.get("deepspeed.git_version_info"), "version", "0.0.0"))


def describe(builder: Any) -> Op:
    if own := tuple(facts_of(builder.name).own_sources.split()):
        prebuilt = f"deepspeed.ops.transformer.inference.{builder.name}_op"
        return Op(builder.name, prebuilt, "", True, own, read_with_headers(own, (), CSRC.joinpath))
    version = deepspeed_version(builder)
    require_supported_deepspeed(version)
    on_gpu = facts_of(builder.name).on_gpu
    # A copy with the answers that would take rocminfo, nvcc or a ROCm folder to find.
    builder = copy.copy(builder)
    vars(builder).update(
        build_for_cpu=not on_gpu,
        get_rocm_wavefront_size=lambda: "32",
        installed_rocm_version=lambda: (0, 0),
        is_cuda_enable=lambda: "-D__DISABLE_CUDA__",
    )
    base = Path(builder.deepspeed_src_path("."))
    package = base / "deepspeed" if (base / "deepspeed").is_dir() else base.parent

    def locate(path: str) -> Path:
        top, _, rest = path.partition("/")
        return {"deepspeed": package, _OUTSIDE: Path("/")}.get(top, base / top) / rest

    def flags(given: list[str]) -> tuple[str, ...]:
        return tuple(flag for flag in given if flag and not _DROPPED.match(flag))

    sources, include_dirs = (
        tuple(map(_as_in_repository, filter(None, paths))) for paths in (builder.sources(), builder.include_paths())
    )
    host_flags = flags(builder.cxx_args())
    given = [] if facts_of(builder.name).links_dskernels else builder.extra_ldflags()
    link_flags = tuple(flag for flag in given if flag not in ("", "-lcurand"))
    if facts_of(builder.name).needs == "libaio":  # DeepSpeed tells users to point these at a libaio of their own
        host_flags += tuple(words_of("CFLAGS"))
        link_flags += (*words_of("LDFLAGS"), "-laio")
    return Op(
        name=builder.name,
        import_name=builder.absolute_name(),
        deepspeed=version,
        on_gpu=on_gpu,
        sources=sources,
        include_dirs=include_dirs,
        host_flags=host_flags,
        device_flags=flags(builder.nvcc_args()) if on_gpu else (),
        link_flags=link_flags + (("-fopenmp",) if "-fopenmp" in host_flags else ()),
        files=read_with_headers(sources, include_dirs, locate),
    )


def _as_in_repository(path: str) -> str:
    path = posixpath.normpath(path)
    return _OUTSIDE + path if posixpath.isabs(path) else re.sub(r"^\.\./", "deepspeed/", path)
