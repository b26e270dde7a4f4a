"""Fill the cache ahead of time; needs no GPU."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from typing import Any

from .. import archs, build
from ..adapter.describe import describe, is_built_by_us
from ..adapter.installed import builders
from ..adapter.support import obstacle
from ..messages import CompatError
from ..ops import COMPANIONS, DEFAULT_OPS
from .common import UsageError, chosen_ops, enabled_stack


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"default: {', '.join(DEFAULT_OPS)}")
    parser.add_argument(
        "--arch",
        action="append",
        default=[],
        help="such as gfx942,gfx1100; default: PYTORCH_ROCM_ARCH, else this machine's",
    )


def run(options: argparse.Namespace) -> dict[str, Any]:
    try:
        requested = archs.parse(" ".join(options.arch), "--arch")
    except CompatError as error:
        raise UsageError(str(error)) from None
    enabled_stack()
    known = {name: builder for name, builder in builders().items() if is_built_by_us(builder)}
    names = chosen_ops(options.ops, known)
    chosen = [known[name] for name in dict.fromkeys(names + [COMPANIONS[name] for name in names if name in COMPANIONS])]
    if reason := next(filter(None, map(obstacle, chosen)), None):
        raise CompatError(reason)
    libraries = {
        op.name: str(build.fill_cache(op, (requested or archs.targets()) if op.on_gpu else ()))
        for op in map(describe, chosen)
    }
    return {"ok": True, "libraries": libraries}


def as_text(result: dict[str, Any]) -> Iterable[str]:
    return (f"{name}: {path}" for name, path in result["libraries"].items())
