"""Each function that we stand in for or patch, beside stock DeepSpeed's, on an NVIDIA GPU. See README.md."""

import argparse
import functools
import random
import re
import statistics

import nvidia
import torch
from calls import CALLS, Size
from timers import microseconds
from torch.utils._pytree import tree_leaves


def results_of(module, function, make, size):
    """All that one call returns or changes."""
    torch.manual_seed(0)
    arguments, prime = make(module, size)
    prime()
    returned = getattr(module, function)(*arguments)
    return [
        tensor.float().clone()
        for tensor in tree_leaves([returned, arguments])
        if torch.is_tensor(tensor) and tensor.is_cuda
    ]


def stock_agrees(modules, function, make, size):
    """Ours is checked by `verify`. Each result may differ by a step of its rounding."""
    ours, stock = (results_of(module, function, make, size) for module in modules.values())
    return all(
        a.numel() == b.numel() and (a.flatten() - b.flatten()).norm() <= 0.05 * a.norm() for a, b in zip(ours, stock)
    )


def measure(op, function, label, make, size):
    modules = {"ours": nvidia.module(op), "stock": nvidia.module(op, stock=True)}
    if not hasattr(modules["stock"], function):
        return None
    is_right = "_sr_" in function or stock_agrees(modules, function, make, size)
    made = {who: make(module, size) for who, module in modules.items()}
    calls = {who: functools.partial(getattr(modules[who], function), *made[who][0]) for who in made}
    times = microseconds(calls, lambda who: made[who][1](), count=100 if size.is_small else 20, rounds=21)
    name, gain = f"{op}.{function}{label} {size}", times["stock"] / times["ours"]
    print(
        f"{name:<92}{times['ours']:9.1f} us{times['stock']:9.1f} us{gain:6.2f}x" + " (stock is wrong)" * (not is_right),
        flush=True,
    )
    return (gain, name) if is_right else None


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the names; default: all")
    parser.add_argument("--seed", type=int, default=random.randrange(10**4), help="of the sizes; default: a new one")
    parser.add_argument("--width", type=int, help="of every row; default: drawn from 768 to 4096")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, seed {options.seed}")
    gains = []
    for op, function, label, make in CALLS:
        draw = random.Random(f"{options.seed} {function}")
        for rows in (1, draw.randint(2, 24), 64 * draw.randint(32, 128)):
            size = Size(rows, options.width or 256 * draw.randint(3, 16))
            if re.search(options.pattern, f"{op}.{function}{label}"):
                gains.append(measure(op, function, label, make, size))
    gains = sorted(filter(None, gains))
    mean, slower = statistics.geometric_mean(gain for gain, _ in gains), sum(gain < 1 / 1.1 for gain, _ in gains)
    print(f"{len(gains)} rows, {mean:.2f}x stock in the geometric mean.")
    print(f"{slower} take over 1.1 times as long. The worst:")
    print(*(f"{gain:6.2f}x {name}" for gain, name in gains[:12]), sep="\n")


if __name__ == "__main__":
    main()
