"""Stock DeepSpeed's build and ours, side by side. Run it on an idle machine: tests/rig/tools benchmarks/build.py"""

import statistics
import sys
import tempfile
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parent.parent / folder) for folder in ("src", "tests")]

from code_objects import kernel_resources  # noqa: E402
from stacks import MAIN_OPS, NEWEST  # noqa: E402

INFERENCE, CORE = MAIN_OPS
STOCK = NEWEST.but(stock=True)
SPEED_FIXES = ("lean-binding", "unreached-code", "norm-launch-bounds")
WARM_RUNS = 5
# torch's load() needs a CXX that compiles host files as HIP.
HOST_COMPILER = """#!/bin/sh
case " $* " in *" -c "*) exec amdclang++ -x hip --cuda-host-only "$@" ;; *) exec g++ "$@" ;; esac
"""


def print_kernels(op, baseline, ours):
    before, after = kernel_resources(baseline["file"]), kernel_resources(ours["file"])
    common = before.keys() & after.keys()
    assert common, "no kernel to compare"
    spilling = [name for name in after if after[name][1] > before.get(name, (0, 0))[1]]
    registers = " -> ".join(f"{statistics.mean(table[name][0] for name in common):.1f}" for table in (before, after))
    print(
        f"{op}: {len(after)} kernels, {len(spilling)} with new scratch",
        "with any scratch: "
        + " -> ".join(str(sum(scratch > 0 for _, scratch in table.values())) for table in (before, after)),
        f"mean registers of the {len(common)} in both: {registers}",
        *spilling,
        sep="\n  ",
    )


def print_cold(title, baseline, ours):
    def figures(run):
        return f"{run['seconds']:.1f} s, {run['cpu']:.0f} CPU s, {run['peak'] / 1e9:.2f} GB"

    print(f"{title}: {figures(baseline)} -> {figures(ours)}; {baseline['seconds'] / ours['seconds']:.1f}x")


def main(folder):
    def measure(stack, *arguments, place="shared", **env):
        (folder / place).mkdir(exist_ok=True)
        caches = {"DS_ROCM_COMPAT_CACHE": folder / "ours", "TORCH_EXTENSIONS_DIR": folder / place / "torch"}
        return stack.script("measure", *arguments, cwd=folder / place, **caches, **env)

    def warm(stack, *arguments):
        return statistics.median(measure(stack, *arguments)["seconds"] for _ in range(WARM_RUNS)) * 1000

    compiler = folder / "g++"
    compiler.write_text(HOST_COMPILER)
    compiler.chmod(0o755)
    by_torch = {"CXX": compiler, "PYTORCH_ROCM_ARCH": NEWEST.gpu}
    print(NEWEST)
    stock, ours = (measure(stack, "builder", INFERENCE) for stack in (STOCK, NEWEST))
    print_cold(f"cold {INFERENCE}, stock -> ours", stock, ours)
    third_token = measure(NEWEST, "third_token", "distilbert/distilgpt2")
    print_cold(
        f"stock's build of {INFERENCE} -> our third token, with no fused kernels in the cache", stock, third_token
    )
    core = measure(NEWEST, "builder", CORE)
    plain = measure(NEWEST, "cpp_extension", CORE, *SPEED_FIXES, place="plain", **by_torch)
    print_cold(f"cold {CORE}, cpp_extension.load with the fixes for correctness -> ours", plain, core)
    print_cold(
        f"cold {CORE}, cpp_extension.load with those for speed too -> ours",
        measure(NEWEST, "cpp_extension", CORE, place="lean", **by_torch),
        core,
    )
    stock_ms, our_ms, direct_ms = (
        warm(STOCK, "builder", INFERENCE),
        warm(NEWEST, "builder", INFERENCE),
        warm(NEWEST, "direct", INFERENCE, ours["file"]),
    )
    print(f"warm load: {stock_ms:.0f} ms -> {our_ms:.1f} ms; {stock_ms / our_ms:.0f}x")
    print(f"importing the library alone: {direct_ms:.1f} ms")
    print_kernels(INFERENCE, stock, ours)
    print_kernels(CORE, plain, core)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
