"""Our `generate` beside what a user could pick instead, on an NVIDIA GPU. See README.md."""

import argparse
import functools
import gc
from dataclasses import replace

import llama_cpp
import nvidia
import torch
import transformers
import xtts
from compiled_loop import CompiledLoop
from generate import BF16, FP32, LLAMA_1B, LLAMA_8B, QWEN2_SMALL, report

from ds_rocm_compat.cli import timing
from ds_rocm_compat.models import fused

SAMPLED = timing.Work(tokens=128)
BATCHES = [replace(SAMPLED, batch=batch, samples=False) for batch in (4, 16, 64)]
MODELS = {
    "qwen2": (QWEN2_SMALL, [SAMPLED]),
    "1b": (LLAMA_1B, [SAMPLED, replace(SAMPLED, prompt=8000), *BATCHES[:2]]),
    "8b": (LLAMA_8B, [SAMPLED, *BATCHES]),
}


def measure(name, options):
    settings, works = MODELS[name]
    model = timing.random_model(settings, BF16)
    fused.fuse(model)
    theirs = llama_cpp.milliseconds(options.llama_cpp, model.config, works)
    for work in works:
        timers = {"ours": functools.partial(timing.time_generate, model, work)}
        if work.batch == 1 and options.compiled:
            timers["compiled loop"] = CompiledLoop(model.config, BF16, work).time
        times = timing.contest(timers, options.rounds) | ({"llama.cpp": theirs[work]} if theirs else {})
        report(name, f"{work.batch}x{work.prompt}", times)
    steps = {"ours": 4, "one token": 1}
    timers = {who: functools.partial(timing.time_forward, model, SAMPLED, count) for who, count in steps.items()}
    report(name, "4 tokens", timing.contest(timers, options.rounds))
    assert fused.is_serving(model.base_model)


def measure_xtts(options):
    models = {"ours": xtts.load(use_deepspeed=True), "plain": xtts.load(use_deepspeed=False)}
    timers = {"ours": functools.partial(xtts.time_inference, models["ours"])}
    if options.compiled:
        config = transformers.AutoConfig.for_model(**timing.XTTS)
        timers["compiled loop"] = CompiledLoop(config, FP32, SAMPLED).time
    plain = timing.contest({"plain": functools.partial(xtts.time_inference, models["plain"])}, 1, warm_ups=0)
    report("xtts", "inference", timing.contest(timers, options.rounds) | plain)
    report(
        "xtts",
        "stream",
        timing.contest({who: functools.partial(xtts.time_stream, each) for who, each in models.items()}, 1),
    )
    assert fused.is_serving(models["ours"].gpt.gpt)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=[*MODELS, "xtts"], help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--llama-cpp", metavar="FOLDER", help="that holds llama-bench and llama-batched-bench")
    parser.add_argument("--without-compiled", dest="compiled", action="store_false")
    options = parser.parse_args()
    nvidia.turn_on()
    torch.set_grad_enabled(False)
    print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}, transformers {transformers.__version__}")
    for name in options.models:
        measure_xtts(options) if name == "xtts" else measure(name, options)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
