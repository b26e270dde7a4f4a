"""Fixes that change no result."""

from ..ops import OPS
from .edits import Rewrite
from .fix import Fix

FIXES = (
    Fix(
        "lean-binding",
        "Compiles the binding with fewer of torch's headers",
        "a build that takes twice as long",
        [name for name, facts in OPS.items() if facts.lean],
        [Rewrite("lean-binding")],
    ),
)
