"""A Llama of 8B with 4-bit and 8-bit weights, beside llama.cpp and our own 16 bits, on an NVIDIA GPU. See README.md."""

import argparse
import copy
import functools
import gc
import time
from dataclasses import replace

import llama_cpp
import nvidia
import torch
import transformers
from generate import BF16, LLAMA_8B, report, time_prompt
from peers import BATCHES, SAMPLED

from ds_rocm_compat.cli import timing
from ds_rocm_compat.models import fused

BESIDE_LLAMA_CPP = [SAMPLED, replace(SAMPLED, prompt=8000), BATCHES[0]]
BESIDE_16_BITS = [replace(SAMPLED, batch=batch, samples=False, tokens=32) for batch in (8, 16, 24, 64)]
FORMATS = {4: "Q4_0", 8: "Q8_0"}


def quantized(model, bits):
    import deepspeed

    return deepspeed.init_inference(model, dtype=torch.int8, quant={"weight": {"num_bits": bits}}).module


def report_loading(on_cpu):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    start, model = time.perf_counter(), quantized(on_cpu, 4)
    seconds = time.perf_counter() - start
    timing.time_generate(model, timing.Work(prompt=4000, tokens=8))
    peak, after = torch.cuda.max_memory_allocated() / 1e9, torch.cuda.memory_allocated() / 1e9
    print(f"int4 from the CPU in {seconds:.0f} s; through a prompt of 4000 at most {peak:.2f} GB, and then {after:.2f}")
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-cpp", metavar="FOLDER", help="that holds llama-bench and llama-batched-bench")
    options = parser.parse_args()
    nvidia.turn_on()
    torch.set_grad_enabled(False)
    print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}, transformers {transformers.__version__}")
    models = {4: report_loading(timing.random_model(LLAMA_8B, BF16).cpu())}
    in_16_bits = timing.random_model(LLAMA_8B, BF16)
    models[8] = quantized(copy.deepcopy(in_16_bits), 8)
    fused.fuse(in_16_bits)
    for bits, model in models.items():
        theirs = llama_cpp.milliseconds(options.llama_cpp, model.config, BESIDE_LLAMA_CPP, FORMATS[bits])
        for work in BESIDE_LLAMA_CPP:
            times = timing.contest_of({"ours": model}, timing.time_generate, work, options.rounds)
            report(f"int{bits}", f"{work.batch}x{work.prompt}", times | ({"llama.cpp": theirs[work]} if theirs else {}))
        contest = functools.partial(timing.contest_of, {"ours": model, "16 bits": in_16_bits}, rounds=options.rounds)
        for work in BESIDE_16_BITS:
            report(f"int{bits}", f"{work.batch}x{work.prompt}", contest(timing.time_generate, work))
        report(f"int{bits}", "prompt", contest(time_prompt, timing.Work(prompt=2000)))
        assert fused.is_serving(model.base_model)


if __name__ == "__main__":
    main()
