"""Run the kernels on this GPU against plain PyTorch."""

from __future__ import annotations

import argparse
import importlib.metadata
import sys
from collections.abc import Iterable
from typing import Any

from .. import hook
from ..adapter.installed import builders
from ..messages import CompatError, say
from ..verify import report
from ..verify.registry import checked_ops
from ..verify.runner import Result, run_op
from .common import chosen_ops

as_text = report.as_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "ops", nargs="*", metavar="OP", help="or `all`; default: transformer_inference and inference_core_ops"
    )
    parser.add_argument("--full", action="store_true", help="sweep every launch boundary, and add random shapes")
    parser.add_argument("--seed", type=int, default=0, help="of the inputs and the random shapes")


def run(options: argparse.Namespace) -> dict[str, Any]:
    try:
        import torch
    except ImportError:
        raise CompatError("torch is not installed. Run `ds-rocm-compat doctor`.") from None
    if not torch.cuda.is_available():
        raise CompatError("torch sees no GPU to verify. Run `ds-rocm-compat doctor`.")
    known = builders()
    checked = [name for name in checked_ops() if name in known]
    names = chosen_ops(options.ops, [*checked, "all"])
    results = [result for name in (checked if "all" in names else names) for result in _verify(known[name], options)]
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    machine = {
        "gpu": gpu.name,
        "arch": getattr(gpu, "gcnArchName", ""),
        "torch": str(torch.__version__),
        "hip": torch.version.hip,
        "deepspeed": sys.modules["deepspeed"].__version__,
        "ds_rocm_compat": _own_version() if hook.is_armed() else "off",
    }
    return {"machine": machine, "full": options.full, "seed": options.seed, **report.summarise(results)}


def _own_version() -> str:
    return next((found.version for found in importlib.metadata.distributions(name="ds-rocm-compat")), "not installed")


def _verify(builder: Any, options: argparse.Namespace) -> Iterable[Result]:
    try:
        library = builder.load(verbose=False).__file__
    except (RuntimeError, ImportError) as error:
        return [Result(builder.name, "(load)", "-", "load()", "raised", str(error)[:1000])]
    say(f"verifying {builder.name}")
    return run_op(builder.name, library, options.full, options.seed)
