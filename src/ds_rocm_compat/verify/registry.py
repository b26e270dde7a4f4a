"""The list of cases. A check, at one shape and dtype, is a case."""

from __future__ import annotations

import importlib
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..ops import OPS

FLOATS = ("fp32", "fp16", "bf16")
UNTYPED = ("-",)
RANDOM_SHAPES = 6
Shape = tuple[Any, ...]
Body = Callable[..., None]


@dataclass(frozen=True)
class Shapes:
    quick: Sequence[Shape] = ((),)
    sweep: Sequence[Shape] = ()  # with --full
    draw: Callable[[random.Random], Shape] | None = None  # with --full, from its seed


@dataclass(frozen=True)
class Check:
    op: str
    function: str  # `{}` stands for the dtype
    dtypes: Sequence[str]
    shapes: Shapes
    body: Body
    in_every_release: bool


@dataclass(frozen=True)
class Case:
    check: Check
    dtype: str
    shape: Shape

    @property
    def function(self) -> str:
        return self.check.function.format(self.dtype)

    @property
    def label(self) -> str:
        code = self.check.body.__code__
        arguments = ", ".join(f"{name}={value}" for name, value in zip(code.co_varnames[1:], self.shape))
        return f"{self.check.body.__name__}({arguments})"

    def seed(self, run_seed: int) -> int:
        return zlib.crc32(f"{run_seed} {self.function} {self.label}".encode())


_checks: list[Check] = []


def check(
    op: str, function: str, shapes: Shapes | None = None, dtypes: Sequence[str] = FLOATS, in_every_release: bool = True
) -> Callable[[Body], Body]:
    """Register `body(trial, *shape)`."""

    def register(body: Body) -> Body:
        _checks.append(Check(op, function, dtypes, shapes or Shapes(), body, in_every_release))
        return body

    return register


def cases_of(op: str, full: bool, seed: int) -> Iterator[Case]:
    modules = [importlib.import_module(f"{__package__}.cases.{name}").__name__ for name in OPS[op].cases.split()]
    for item in (item for module in modules for item in _checks if item.body.__module__ == module):
        if item.op != op:
            continue
        for dtype in item.dtypes:
            shapes = list(item.shapes.quick)
            if full:
                generator = random.Random(f"{seed} {item.function} {dtype}")
                shapes += item.shapes.sweep
                shapes += [item.shapes.draw(generator) for _ in range(RANDOM_SHAPES)] if item.shapes.draw else []
            yield from (Case(item, dtype, shape) for shape in dict.fromkeys(shapes))
