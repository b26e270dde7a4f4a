"""Time a model of XTTS's shape on this GPU, with and without `init_inference`."""

from __future__ import annotations

import argparse
import copy
import importlib.util
from collections.abc import Callable, Iterable
from typing import Any

from ..builders.installed import builders
from ..messages import CompatError, say
from .common import UsageError, enabled_stack, machine, require_gpu

ROUND_MILLISECONDS = 1000
MOST_LAYERS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", type=int, default=30, help="fewer for a small GPU (default: 30, as XTTS has)")
    parser.add_argument("--weights", type=str.lower, choices=("int8", "int4"), help="quantize the accelerated model")


def run(options: argparse.Namespace) -> dict[str, Any]:
    if not 1 <= options.layers <= MOST_LAYERS:
        raise UsageError(f"--layers takes 1 to {MOST_LAYERS}")
    enabled_stack()
    require_gpu("time")
    if not importlib.util.find_spec("transformers"):
        raise CompatError("transformers is not installed. Run `pip install transformers`.")
    builders()
    import deepspeed
    import torch

    from ..models import fused
    from . import timing

    try:
        plain = timing.random_model({**timing.XTTS, "n_layer": options.layers}, torch.float32)
        if options.weights:
            bits = {"weight": {"num_bits": int(options.weights.removeprefix("int"))}}
            engine = deepspeed.init_inference(copy.deepcopy(plain), dtype=torch.int8, quant=bits)
        else:
            engine = deepspeed.init_inference(timing.twin(plain), dtype=torch.float32, replace_with_kernel_inject=True)
        models = {"plain": plain, "accelerated": engine.module}
        say("timing")
        slowest = max(timing.contest_of(models, timing.time_forward, timing.Work(tokens=1), rounds=1).values())
        work = timing.Work(tokens=max(1, min(timing.Work.tokens, int(ROUND_MILLISECONDS / slowest))))
        rounds = 5 if slowest < ROUND_MILLISECONDS else 1
        timers: dict[str, Callable[..., float]] = {"forward": timing.time_forward, "generate": timing.time_generate}
        times = {name: timing.contest_of(models, timer, work, rounds) for name, timer in timers.items()}
    except torch.cuda.OutOfMemoryError:
        raise CompatError("The GPU has too little free memory. Close other programs, or pass --layers 8.") from None
    results = [
        {"work": name, "speedup": ms["plain"] / ms["accelerated"], **{f"{who}_ms": ms[who] for who in ms}}
        for name, ms in times.items()
    ]
    model = f"GPT-2, {options.layers} layers of 1024, fp32, a prompt of {work.prompt} tokens"
    model += f", accelerated with {options.weights} weights" if options.weights else ""
    is_fused = fused.is_serving(engine.module.transformer)
    return {"ok": True, "machine": machine(), "model": model, "fused": is_fused, "results": results}


def as_text(result: dict[str, Any]) -> Iterable[str]:
    yield f"{result['machine']['gpu']}: {result['model']}, {'on' if result['fused'] else 'NOT on'} the fused route"
    yield f"{'ms a token':<12}{'plain':>10}{'accelerated':>14}{'speed-up':>11}"
    for row in result["results"]:
        yield "{work:<12}{plain_ms:>10.2f}{accelerated_ms:>14.2f}{speedup:>10.1f}x".format(**row)
