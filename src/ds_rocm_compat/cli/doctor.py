"""What was found, what will work, and what to do about the rest."""

from __future__ import annotations

import argparse
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from .. import hook
from ..build.headers import python_headers, require_math_headers
from ..build.plan import make_plan
from ..builders import installed, loading
from ..builders.describe import is_built_by_us, is_deepspeeds
from ..builders.support import why_unsupported
from ..cache import folders, store
from ..messages import CompatError
from ..ops import DEFAULT_OPS
from ..system import advice, archs
from ..system.stack import minor_of, probe, require_supported_deepspeed, untested
from ..system.toolchain import find_cxx, find_rocm
from .common import version_of

KFD = Path("/dev/kfd")
RENDER_NODES = Path("/dev/dri")


@dataclass(frozen=True)
class Finding:
    name: str
    status: str  # a check: ok, warning or problem. An op: ready, will build or can't
    detail: str  # unless all is well, it ends with the way out


Verdict = tuple[str, str]


def _tested(detail: str, versions: dict[str, str], gpus: tuple[str, ...] = ()) -> Verdict:
    if untested(versions, gpus):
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
    started = subprocess.run([sys.executable, "-c", "import sys; sys.modules['ds_rocm_compat']"], capture_output=True)
    if started.returncode:
        return "warning", "new interpreters don't arm it. `pip install` this package, or `import ds_rocm_compat`."
    return "ok", "armed in every interpreter of this environment"


def _torch() -> Verdict:
    return _tested(f"{probe().torch} (HIP {probe().torch_hip})", {"torch": probe().torch})


def _deepspeed() -> Verdict:
    installed.builders()
    version = sys.modules["deepspeed"].__version__
    require_supported_deepspeed(version)
    return _tested(version, {"DeepSpeed": version})


def _transformers() -> Verdict:
    version, coqui = version_of("transformers"), version_of("coqui-tts")
    if (0, 0) < minor_of(coqui) <= (0, 28) and minor_of(version) > (5, 18):
        return "warning", (
            f"{version} may break coqui-tts {coqui}, which fails on 5.27 even without DeepSpeed. "
            "For XTTS, run `pip install 'transformers<5.19'`."
        )
    return "ok", f"{version}; only models and `bench` need it"


def _rocm() -> Verdict:
    torch_hip = _torch_hip()
    rocm = find_rocm(torch_hip)
    if torch_hip and minor_of(torch_hip) != rocm.hip_version[:2]:
        wanted = "{}.{}".format(*minor_of(getattr(sys.modules["torch.version"], "rocm", None) or torch_hip))
        return "warning", (
            f"{rocm.release} in {rocm.root} differs from torch's {wanted}. Run `ds-rocm-compat verify`; "
            f"if that fails, install ROCm {wanted} and `export ROCM_PATH={advice.usual_folder(wanted)}`."
        )
    return _tested(f"{rocm.release} in {rocm.root}", {"ROCm": rocm.release})


def _gpus() -> Verdict:
    requested, seen = archs.requested(), archs.gpus() if _torch_hip() else []
    if not seen:
        nodes = [KFD, *RENDER_NODES.glob("renderD*")] if KFD.exists() else []
        if denied := [node for node in nodes if not os.access(node, os.R_OK | os.W_OK)]:
            raise CompatError(
                f"no permission for {denied[0]}. Run `sudo usermod -aG render,video $USER`, and log in again."
            )
        if requested:
            return "warning", f"none seen; building for {', '.join(requested)}. Run `ds-rocm-compat verify` on a GPU."
        raise CompatError(
            "torch sees none. To build for another machine, run `export PYTORCH_ROCM_ARCH=gfx942` with its arch."
        )
    targets = archs.targets()
    detail = f"{', '.join(seen)}; building for {', '.join(targets)}"
    if not archs.covers(targets, seen[:1]):
        usable = next(index for index, gpu in enumerate(seen) if archs.covers(targets, [gpu]))
        return "warning", f"{detail}, which is not the first. Run `export HIP_VISIBLE_DEVICES={usable}`."
    if requested and not archs.covers(requested, archs.usable()):
        cure = f"Unless you mean that, run `unset {' '.join(archs.VARIABLES)}`."
        return "warning", f"{detail}, but `build` and prebuilds would be for {', '.join(requested)}. {cure}"
    return _tested(detail, {}, targets)


def _cache() -> Verdict:
    writable = folders.first_writable()
    counts = [f"{folder.root} ({len(store.entries_in(folder))} entries)" for folder in folders.search_path()]
    return "ok", f"{', '.join(counts)}; builds go to {writable.root}"


def _op(builder: Any) -> Verdict:
    if reason := why_unsupported(builder.name):
        raise CompatError(reason)
    if not is_built_by_us(builder):
        return "will build", "at first use, by DeepSpeed itself; untested"
    request = loading.request_of(builder)
    if where := "prebuilt" if loading.prebuilt(request) else request.cached() and "in the cache":
        return "ready", where
    make_plan(probe(), op := request.op)
    python_headers()
    if rocm := request.toolchain.rocm:
        require_math_headers(rocm, op)
    folders.first_writable()
    return "will build", f"at first use, or now with `ds-rocm-compat build {op.name}`"


def _attempt(name: str, check: Callable[..., Verdict], *arguments: Any, failure: str = "problem") -> Finding:
    """A check that fails is a finding, never a crash."""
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


def run(options: argparse.Namespace) -> dict[str, Any]:
    checks = [_attempt(name, check) for name, check in CHECKS.items()]
    broken = [finding.name for finding in checks if finding.status == "problem"]
    if blocker := next((name for name in ("hook", "torch", "deepspeed") if name in broken), None):
        ops = [Finding(name, "can't", f"see {blocker} above") for name in DEFAULT_OPS]
    else:
        known = [each for each in installed.builders().values() if is_deepspeeds(each) or is_built_by_us(each)]
        ops = [_attempt(builder.name, _op, builder, failure="can't") for builder in known]
    broken += [finding.name for finding in ops if finding.status == "can't"]
    ok = set(broken).isdisjoint((*ESSENTIAL, *DEFAULT_OPS))
    return {"ok": ok, "checks": list(map(asdict, checks)), "ops": list(map(asdict, ops))}


def as_text(result: dict[str, Any]) -> Iterable[str]:
    for section in ("checks", "ops"):
        for finding in result[section]:
            yield f"{finding['name']:<24}{finding['status']:<12}{finding['detail']}"
        yield ""
    yield "The main ops can work here." if result["ok"] else "The main ops cannot work here until the above is fixed."
