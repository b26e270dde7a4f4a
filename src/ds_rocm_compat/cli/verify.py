"""Run the kernels on this GPU against plain PyTorch."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from typing import Any

from ..builders.installed import builders
from ..messages import say
from ..ops import DEFAULT_OPS, OPS
from ..verify import report
from ..verify.runner import Result, run_op
from .common import chosen_ops, machine, require_gpu

as_text = report.as_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"or `all`; default: {', '.join(DEFAULT_OPS)}")
    parser.add_argument("--full", action="store_true", help="sweep every launch boundary, and add random shapes")
    parser.add_argument("--seed", type=int, default=0, help="of the inputs and the random shapes")


def run(options: argparse.Namespace) -> dict[str, Any]:
    require_gpu("verify")
    known = builders()
    checked = [name for name, facts in OPS.items() if facts.cases and name in known]
    names = chosen_ops(options.ops, [*checked, "all"])
    results = [result for name in (checked if "all" in names else names) for result in _verify(known[name], options)]
    return {"machine": machine(), "full": options.full, "seed": options.seed, **report.summarise(results)}


def _verify(builder: Any, options: argparse.Namespace) -> Iterable[Result]:
    try:
        library = builder.load(verbose=False).__file__
    except (RuntimeError, ImportError) as error:
        return [Result(builder.name, "(load)", "-", "load()", "raised", str(error)[:1000])]
    say(f"verifying {builder.name}")
    return run_op(builder.name, library, options.full, options.seed)
