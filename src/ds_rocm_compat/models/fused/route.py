"""Puts a model on the fused route."""

from __future__ import annotations

from typing import Any

from ...messages import warn
from ..report import Route
from . import sampling
from .beams import bind_reordering
from .forward import FusedForward, bodies_in
from .generate import bind_loop


def fuse(model: Any, announce: bool = True, ranks: Any = None) -> tuple[Route, ...]:
    """Builds the kernels if need be, and says what will run. Without `announce`, the first token says it.

    `ranks` is the process group over which the model is split, if it is. All its ranks must do this.
    """
    routes = []
    for body in bodies_in(model):
        if forward := FusedForward.bind(body, "forward"):
            forward.ranks = forward.ranks if ranks is None else ranks
            routes.append(forward.route())
            if announce:
                forward.announce(routes[-1].reason)
        else:
            routes.append(Route(type(body).__name__, "its forward has been replaced; undo that patch"))
            warn(str(routes[-1]))
    for module in model.modules():
        if hasattr(type(module), "generate") and bodies_in(module):
            bind_loop(module)
            bind_reordering(module)
        for name in sampling.METHODS:
            sampling.FusedProcessors.bind(module, name)
    return tuple(routes)
