"""A fix to the sources of some ops."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..sources import OURS, Op
from .edits import Edit

GPU_OPS = ("every GPU op",)


def kernels(names: str) -> tuple[str, ...]:
    """Our sources in csrc/kernels/."""
    return tuple(f"{OURS}kernels/{name}.hip" for name in names.split())


@dataclass(frozen=True)
class Fix:
    id: str
    summary: str
    symptom: str  # what users get without it
    ops: Collection[str]
    edits: Sequence[Edit]
    case: str = ""  # of `verify`, on the first op: a part of the name of one that fails without it
    requires: str = ""  # the ids of earlier fixes that it is wrong without, on the ops that they concern
    issue: int = 0  # DeepSpeed's

    def concerns(self, op: Op) -> bool:
        return op.name in self.ops or (op.on_gpu and not op.is_ours and self.ops == GPU_OPS)
