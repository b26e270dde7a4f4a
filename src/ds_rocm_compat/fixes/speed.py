"""Fixes that change no result."""

from ..ops import MAIN_OPS, OPS
from .edits import Replace, Rewrite
from .fix import Fix

FIXES = (
    Fix(
        "norm-launch-bounds",
        "Tells clang the block size of the residual layer norm, for which it would assume 1024 threads",
        "wide rows spill registers to memory on gfx942",
        MAIN_OPS,
        [Rewrite("norm-launch-bounds")],
    ),
    Fix(
        "lean-binding",
        "Compiles the binding with fewer of torch's headers",
        "a build that takes twice as long",
        [name for name, facts in OPS.items() if facts.lean],
        [Rewrite("lean-binding")],
    ),
    Fix(
        "unreached-code",
        "Leaves out the wrappers and the narrow norm kernels that our entry points never call",
        "a longer build",
        MAIN_OPS,
        [
            Replace(("bias_activation.cpp", "layer_norm.cpp", "rms_norm.cpp", "gated_activation_kernels.cpp")),
            Rewrite("unreached-code"),
        ],
        requires="inference-entry-points core-entry-points",
    ),
)
