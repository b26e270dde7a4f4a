"""Stock DeepSpeed's builds and ours, side by side. Run it on an idle machine: tests/rig/tools benchmarks/build.py"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parent.parent / folder) for folder in ("src", "tests")]

from sources import installed_ops, unpack_deepspeed  # noqa: E402
from stacks import FUSED, NEWEST  # noqa: E402

from ds_rocm_compat.ops import CORE, EXPERTS, INFERENCE, OPS, RAGGED  # noqa: E402

STOCK = NEWEST.but(stock=True)
# Its setup.py cannot build these on ROCm.
NOT_IN_STOCK = (INFERENCE, CORE, RAGGED, EXPERTS, "fp_quantizer", "ragged_ops")
# DeepSpeed's switches are named after the ops, but for these.
SWITCHES = {"async_io": "AIO"}


def built_ops():
    names = [finding["name"] for finding in NEWEST.cli_json("doctor")["ops"] if finding["status"] != "can't"]
    return [name for name in names if name != FUSED and not OPS[name].left_to_deepspeed]


def seconds(stack, *command, **settings):
    start = time.perf_counter()
    stack.run(*command, **settings)
    return time.perf_counter() - start


def loads(folder, ops):
    def measure(stack, *arguments):
        caches = {"DS_ROCM_COMPAT_CACHE": folder / "ours", "TORCH_EXTENSIONS_DIR": folder / "torch"}
        return stack.script("measure", *arguments, cwd=folder, **caches)

    def figures(stack, op):
        first = measure(stack, "builder", op)
        later = measure(stack, "builder", op)["seconds"]
        print(f"{first['seconds']:.1f} s, {first['cpu']:.0f} CPU s, {first['peak'] / 1e9:.2f} GB,", end=" ")
        print(f"later {later * 1000:.0f} ms", end="; ")
        return first["seconds"], later

    for op in ops:
        print(f"load() of {op}, ours and then stock's:", end=" ")
        ours = figures(NEWEST, op)
        try:
            print(*(f"{stock / own:.1f}x" for own, stock in zip(ours, figures(STOCK, op))), flush=True)
        except AssertionError:
            print("stock cannot", flush=True)
    third_token = measure(NEWEST, "third_token", "distilbert/distilgpt2")
    print(f"XTTS's call until the third token: {third_token['seconds']:.1f} s")


def wheel(folder, ops):
    def build(stack, names):
        """The seconds, and the ops that the wheel has: stock drops some."""
        tree = unpack_deepspeed(NEWEST.deepspeed, Path(tempfile.mkdtemp(dir=folder)))
        settings = {f"DS_BUILD_{SWITCHES.get(name, name.upper())}": 1 for name in names}
        settings |= {"PYTORCH_ROCM_ARCH": NEWEST.gpu, "DS_ROCM_COMPAT_CACHE": tree / "cache", "MAX_JOBS": 2}
        time = seconds(
            stack, "pip", "wheel", "--no-build-isolation", "--no-deps", "--no-cache-dir", ".", cwd=tree, **settings
        )
        return time, installed_ops(tree / "deepspeed")

    stock, names = build(STOCK, set(ops) - set(NOT_IN_STOCK))
    ours, same = build(NEWEST, names)
    assert same == names
    print(f"pip wheel of {len(names)} ops: ours {ours:.0f} s, stock {stock:.0f} s; {stock / ours:.1f}x", flush=True)


def commands(folder, ops):
    cache = {"DS_ROCM_COMPAT_CACHE": folder / "ours"}
    NEWEST.run("ds-rocm-compat", "build", **cache)
    for command in ("--version", "cache list", "build", "fixes", "doctor", "verify"):
        print(
            f"ds-rocm-compat {command}: {seconds(NEWEST, 'ds-rocm-compat', *command.split(), **cache):.1f} s",
            flush=True,
        )
    for command in (["ds_report"], ["python", "-c", "import deepspeed"]):
        ours, stock = (min(seconds(stack, *command, **cache) for _ in range(3)) for stack in (NEWEST, STOCK))
        print(f"{command[-1]}: ours {ours:.1f} s, stock {stock:.1f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (loads, wheel, commands)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(parts), help=f"default: {', '.join(parts)}")
    parser.add_argument("--op", action="append", help="default: all")
    options = parser.parse_args()
    print(NEWEST)
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.parts:
            parts[name](Path(scratch), options.op or built_ops())
