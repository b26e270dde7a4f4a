"""Fill the cache ahead of time; needs no GPU."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from typing import Any

from ..builders.describe import is_built_by_us
from ..builders.installed import builders
from ..builders.loading import request_ahead_of_time
from ..builders.support import why_unsupported
from ..messages import CompatError
from ..ops import DEFAULT_OPS, facts_of
from ..system import archs
from .common import UsageError, chosen_ops, enabled_stack


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"default: {', '.join(DEFAULT_OPS)}")
    default = "default: PYTORCH_ROCM_ARCH, else this machine's"
    parser.add_argument("--arch", action="append", default=[], help=f"such as gfx942,gfx1100; {default}")


def run(options: argparse.Namespace) -> dict[str, Any]:
    try:
        requested = archs.parse(" ".join(options.arch), "--arch")
    except CompatError as error:
        raise UsageError(str(error)) from None
    enabled_stack()
    known = {name: builder for name, builder in builders().items() if is_built_by_us(builder)}
    names = chosen_ops(options.ops, known)
    names = list(dict.fromkeys(names + [companion for name in names if (companion := facts_of(name).companion)]))
    if reason := next(filter(None, map(why_unsupported, names)), None):
        raise CompatError(reason)
    requests = [request_ahead_of_time(known[name], requested) for name in names]
    libraries = {request.op.name: str(request.fill_cache()) for request in requests}
    return {"ok": True, "libraries": libraries}


def as_text(result: dict[str, Any]) -> Iterable[str]:
    return (f"{name}: {path}" for name, path in result["libraries"].items())
