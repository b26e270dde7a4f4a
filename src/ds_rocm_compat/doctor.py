"""The checks behind `ds-rocm-compat doctor`. A check that fails is a finding, never a crash."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import archs, build, hook
from .adapter import installed, loading
from .adapter.describe import describe, is_built_by_us, is_deepspeeds
from .adapter.support import obstacle
from .cache import folders, store
from .messages import CompatError
from .ops import DEFAULT_OPS
from .recipe.commands import python_headers, require_math_headers
from .recipe.plan import make_plan
from .stack import numbers, probe, require_supported_deepspeed, untested
from .toolchain import Toolchain, find_cxx, find_rocm

KFD = Path("/dev/kfd")
RENDER_NODES = Path("/dev/dri")


@dataclass(frozen=True)
class Finding:
    name: str
    status: str  # a check: ok, warning or problem. An op: ready, will build or can't
    detail: str  # unless all is well, it ends with the way out


Verdict = tuple[str, str]


def _tested(name: str, version: str, detail: str) -> Verdict:
    if untested({name: version}, ()):
        return "warning", f"{detail} is untested. Run `ds-rocm-compat verify`."
    return "ok", detail


def _torch_hip() -> str:
    try:
        return probe().torch_hip
    except CompatError:
        return ""


def _hook() -> Verdict:
    if not hook.is_enabled():
        raise CompatError("DS_ROCM_COMPAT turns it off. Run `unset DS_ROCM_COMPAT`.")
    if subprocess.run(
        [sys.executable, "-c", "import sys; sys.modules['ds_rocm_compat']"], capture_output=True
    ).returncode:
        return (
            "warning",
            "new interpreters don't arm it. `pip install` this package, or `import ds_rocm_compat`.",
        )
    return "ok", "armed in every interpreter of this environment"


def _torch() -> Verdict:
    stack = probe()
    return _tested("torch", stack.torch, f"{stack.torch} (HIP {stack.torch_hip})")


def _deepspeed() -> Verdict:
    installed.builders()
    version = sys.modules["deepspeed"].__version__
    require_supported_deepspeed(version)
    return _tested("DeepSpeed", version, version)


def _transformers() -> Verdict:
    try:
        version = importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        return "ok", "not installed; only `init_inference` and `bench` need it"
    return "ok", version


def _rocm() -> Verdict:
    torch_hip = _torch_hip()
    rocm = find_rocm(torch_hip)
    require_math_headers(rocm)
    if torch_hip and numbers(torch_hip)[:2] != rocm.hip_version[:2]:
        wanted = ".".join(torch_hip.split(".")[:2])
        return "warning", (
            f"{rocm.release} in {rocm.root} differs from torch's {wanted}. Run `ds-rocm-compat verify`; "
            f"if that fails, install ROCm {wanted} and `export ROCM_PATH=/opt/rocm-{wanted}.0`."
        )
    return _tested("ROCm", rocm.release, f"{rocm.release} in {rocm.root}")


def _gpus() -> Verdict:
    requested, seen = archs.requested(), archs.gpus() if _torch_hip() else []
    if not seen:
        nodes = [KFD, *RENDER_NODES.glob("renderD*")] if KFD.exists() else []
        if denied := [node for node in nodes if not os.access(node, os.R_OK | os.W_OK)]:
            raise CompatError(
                f"no permission for {denied[0]}. Run `sudo usermod -aG render,video $USER`, and log in again."
            )
        if requested:
            return (
                "warning",
                f"none seen; building for {', '.join(requested)}. Run `ds-rocm-compat verify` where there is one.",
            )
        raise CompatError(
            "torch sees none. To build for another machine, run `export PYTORCH_ROCM_ARCH=gfx942` with its arch."
        )
    targets = archs.targets()
    if not any(archs.covers(targets, [gpu]) for gpu in seen):
        raise CompatError(
            f"this machine has {', '.join(seen)}, but {', '.join(targets)} is asked for. "
            f"Run `unset {' '.join(archs.VARIABLES)}`."
        )
    detail = f"{', '.join(seen)}; building for {', '.join(targets)}"
    if not archs.covers(targets, seen[:1]):
        usable = next(index for index, gpu in enumerate(seen) if archs.covers(targets, [gpu]))
        return "warning", f"{detail}, which is not the first. Run `export HIP_VISIBLE_DEVICES={usable}`."
    return (
        ("warning", f"{detail}, which is untested. Run `ds-rocm-compat verify`.")
        if untested({}, targets)
        else ("ok", detail)
    )


def _cache() -> Verdict:
    writable = folders.first_writable()
    counts = [f"{folder.root} ({len(store.entries_in(folder))} entries)" for folder in folders.search_path()]
    return "ok", f"{', '.join(counts)}; builds go to {writable.root}"


def _op(builder: Any) -> Verdict:
    if reason := obstacle(builder):
        raise CompatError(reason)
    if not is_built_by_us(builder):
        return "will build", "at first use, by DeepSpeed itself; untested"
    stack, op = probe(), describe(builder)
    wanted = loading.targets_of(op)
    if loading.has_usable_prebuilt(op, wanted):
        return "ready", "prebuilt"
    if build.cached(op, wanted):
        return "ready", "in the cache"
    make_plan(stack, op)
    python_headers()
    if (rocm := Toolchain.find(stack.torch_hip, op.on_gpu).rocm) and not op.is_ours:
        require_math_headers(rocm)
    folders.first_writable()
    return "will build", f"at first use, or now with `ds-rocm-compat build {op.name}`"


def _attempt(name: str, check: Callable[..., Verdict], *arguments: Any, failure: str = "problem") -> Finding:
    try:
        return Finding(name, *check(*arguments))
    except CompatError as error:
        return Finding(name, failure, str(error))
    except Exception as error:
        return Finding(name, failure, f"the check itself failed: {error!r}")


CHECKS: dict[str, Callable[[], Verdict]] = {
    "python": lambda: ("ok", f"{platform.python_version()}, headers in {python_headers()}"),
    "hook": _hook,
    "torch": _torch,
    "deepspeed": _deepspeed,
    "transformers": _transformers,
    "rocm": _rocm,
    "c++": lambda: ("ok", " ".join(find_cxx())),
    "gpus": _gpus,
    "cache": _cache,
}
ESSENTIAL = ("hook", "torch", "deepspeed", "gpus")  # the rest matter only to ops that are not built yet


def examine() -> tuple[bool, list[Finding], list[Finding]]:
    """Whether the main ops can work, the checks, and the ops."""
    checks = [_attempt(name, check) for name, check in CHECKS.items()]
    broken = [finding.name for finding in checks if finding.status == "problem"]
    if blocker := next((name for name in ("hook", "torch", "deepspeed") if name in broken), None):
        ops = [Finding(name, "can't", f"see {blocker} above") for name in DEFAULT_OPS]
    else:
        known = installed.builders().items()
        ops = [
            _attempt(name, _op, builder, failure="can't")
            for name, builder in known
            if is_deepspeeds(builder) or is_built_by_us(builder)
        ]
    main_ops_work = all(finding.status != "can't" for finding in ops if finding.name in DEFAULT_OPS)
    return main_ops_work and not set(broken) & set(ESSENTIAL), checks, ops
