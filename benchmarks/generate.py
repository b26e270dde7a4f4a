"""The fused route beside the plain model, stock DeepSpeed and torch.compile, on an NVIDIA GPU. See README.md."""

import argparse
import copy
import functools
import gc
from dataclasses import dataclass, replace

import nvidia
import torch
import transformers

from ds_rocm_compat.cli import timing
from ds_rocm_compat.cli.timing import XTTS, Work
from ds_rocm_compat.models import fused

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16


def decoder(model_type, layers, width, inner, heads, key_heads, vocabulary, **settings):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": vocabulary}
    return {
        "model_type": model_type,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        **sizes,
        **settings,
    }


def gpt2(layers, width, heads, vocabulary):
    return {"model_type": "gpt2", "n_layer": layers, "n_embd": width, "n_head": heads, "vocab_size": vocabulary}


QWEN2_SMALL = decoder("qwen2", 24, 896, 4864, 14, 2, 151936)
LLAMA_1B = decoder("llama", 16, 2048, 8192, 32, 8, 128256, tie_word_embeddings=True)
LLAMA_8B = decoder("llama", 32, 4096, 14336, 32, 8, 128256)


def time_prompt(model, work, padding=0):
    ids = timing.prompt_for(model, work)
    mask = torch.ones_like(ids)
    mask[0, :padding] = 0
    return timing.seconds(lambda: model(ids, attention_mask=mask, use_cache=True))


@dataclass(frozen=True)
class Row:
    model: dict
    dtype: torch.dtype
    work: Work = Work()
    rivals: tuple = ()


GOALS = {
    "xtts": Row(XTTS, FP32, rivals=("stock", "compile")),
    "xtts-beams": Row(XTTS, FP16, Work(beams=3), ("stock",)),
    "xtts-batch": Row(XTTS, FP16, Work(batch=16), ("stock",)),
    "1b": Row(LLAMA_1B, BF16, rivals=("compile",)),
    "1b-long": Row(LLAMA_1B, BF16, Work(prompt=8000), ("compile",)),
    "8b": Row(LLAMA_8B, BF16),
}
SHORT = Work(tokens=24)
OTHER_SIZES = {
    "gpt2": Row(gpt2(12, 768, 12, 50257), FP32, SHORT),
    "gpt2-xl": Row(gpt2(48, 1600, 25, 50257), FP16, replace(SHORT, batch=4, prompt=900)),
    "gpt2-batch": Row(gpt2(24, 1280, 20, 8194), FP16, replace(SHORT, batch=96, prompt=300)),
    "smollm": Row(decoder("llama", 30, 576, 1536, 9, 3, 49152), BF16, SHORT),
    "openllama": Row(decoder("llama", 26, 3200, 8640, 32, 32, 32000), FP16, replace(SHORT, batch=2, prompt=1500)),
    "qwen2": Row(QWEN2_SMALL, BF16, replace(SHORT, batch=8, prompt=2000)),
    "qwen3": Row(decoder("qwen3", 28, 2048, 6144, 16, 8, 151936, head_dim=128), BF16, replace(SHORT, batch=32)),
    "mistral": Row(decoder("mistral", 32, 4096, 14336, 32, 8, 32000), FP16, replace(SHORT, batch=4, prompt=5000)),
    "phi3": Row(decoder("phi3", 32, 3072, 8192, 32, 32, 32064), BF16, SHORT),
    "gemma2": Row(decoder("gemma2", 26, 2304, 9216, 8, 4, 256000), BF16, SHORT),
    "gemma3": Row(decoder("gemma3_text", 26, 1152, 6912, 4, 1, 262144, sliding_window=512), BF16, SHORT),
    # The largest prompts that the route takes, beside few weights: its worst case for memory.
    "gpt2-full": Row(gpt2(12, 768, 12, 50257), FP16, replace(SHORT, batch=43, prompt=1000)),
    "smollm-full": Row(decoder("llama", 30, 576, 1536, 9, 3, 49152), BF16, replace(SHORT, batch=40, prompt=2100)),
}
ROWS = GOALS | OTHER_SIZES


def with_deepspeed(plain):
    import deepspeed

    return deepspeed.init_inference(copy.deepcopy(plain), dtype=plain.dtype, replace_with_kernel_inject=True).module


@torch.no_grad()
def peak_bytes(model, work):
    time_prompt(model, Work())  # the BLAS library's workspace is nobody's
    gc.collect()
    others = torch.cuda.memory_allocated() - sum(weight.nbytes for weight in model.parameters())
    torch.cuda.reset_peak_memory_stats()
    timing.time_generate(model, work)
    return torch.cuda.max_memory_allocated() - others


def copy_bandwidth():
    """Bytes read and written each second."""
    source = torch.randn(1 << 30, device="cuda")
    target = torch.empty_like(source)
    timer = functools.partial(timing.seconds, lambda: [target.copy_(source) for _ in range(10)])
    return 20 * source.nbytes / timing.contest({"copy": timer}, rounds=5)["copy"] * 1000


def report(row_name, what, figures, unit="ms"):
    ours = figures["ours"]
    rivals = (f"{name} {value:.2f} ({value / ours:.2f}x)" for name, value in figures.items() if name != "ours")
    print(f"{row_name:<12}{what:<10}ours {ours:.2f} {unit}", *rivals, sep="; ", flush=True)


def measure(name, row, rounds, skipped, bandwidth):
    plain, work = timing.random_model(row.model, row.dtype), row.work
    models = {"ours": timing.twin(plain), "plain": plain}
    fused.fuse(models["ours"])
    report(name, "memory", {who: peak_bytes(model, work) / 1e9 for who, model in models.items()}, "GB")
    rivals = [rival for rival in row.rivals if rival not in skipped]
    if "stock" in rivals:
        models["stock"] = with_deepspeed(plain)
    timers = {who: functools.partial(timing.time_generate, model, work) for who, model in models.items()}
    if "compile" in rivals:  # with a static cache, transformers compiles each step and replays it as a graph
        timers["compile"] = functools.partial(
            timing.time_generate, timing.twin(plain), work, cache_implementation="static"
        )
    report(name, "generate", timing.contest(timers, rounds, warm_ups=1 + ("compile" in rivals)))
    if work.beams == 1:
        report(name, "prompt", timing.contest_of(models, time_prompt, work, rounds))
        padded = functools.partial(time_prompt, padding=work.prompt // 3)
        report(name, "padded", timing.contest_of(models, padded, work, rounds))
        report(name, "forward", forward := timing.contest_of(models, timing.time_forward, work, rounds))
        read = sum(weight.nbytes for weight in plain.base_model.parameters())
        read += plain.lm_head.weight.nbytes - plain.get_input_embeddings().weight.nbytes
        print(f"{name:<12}weights read at {read / forward['ours'] * 1000 / bandwidth:.0%} of the copy bandwidth")
    assert fused.is_serving(models["ours"].base_model)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: {' '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--without", action="append", default=[], choices=("stock", "compile"))
    options = parser.parse_args()
    nvidia.turn_on(stock=True)  # `fuse` needs no hook
    bandwidth = copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}, which copies {bandwidth / 1e12:.2f} TB/s;", end=" ")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    for name in options.rows or ROWS:
        measure(name, ROWS[name], options.rounds, options.without, bandwidth)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
