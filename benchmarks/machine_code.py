"""What the fused route's GEMVs cost on AMD GPUs, by their machine code. It compiles in the rig, and runs nothing.

tests/rig/tools benchmarks/machine_code.py
"""

import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(CHECKOUT / "tests"), str(CHECKOUT / "src")]

from code_objects import gemv_costs  # noqa: E402
from stacks import FUSED, INTEGERS, LATEST  # noqa: E402

# The vector registers of a SIMD's lane, the step in which a wave takes them, and the most waves.
REGISTER_FILES = {"gfx942": (512, 8, 8), "gfx1100": (1536, 24, 16)}


def waves(arch, registers):
    total, step, most = REGISTER_FILES[arch]
    return f"{min(total // (-(-registers // step) * step), most)} of {most}"


def main():
    print(f"ROCm {LATEST.rocm}. Instructions are the main loop's vector ones, for each 16 bytes of weights.")
    print(f"{'arch':<9}{'layout':<9}{'weights':<10}{'batch':>5}{'instructions':>14}{'registers':>11}{'waves':>10}")
    for arch in REGISTER_FILES:
        libraries = LATEST.but(gpu=arch).cli_json("build", FUSED, INTEGERS)["libraries"]
        costs = gemv_costs(libraries[FUSED]) | gemv_costs(libraries[INTEGERS])
        for (layout, weights, batch), (count, registers) in sorted(costs.items()):
            print(
                f"{arch:<9}{layout:<9}{weights:<10}{batch:>5}{count:>14.0f}{registers:>11}{waves(arch, registers):>10}"
            )


if __name__ == "__main__":
    main()
