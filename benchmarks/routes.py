"""`init_inference` on each route, beside stock DeepSpeed and the plain model, on an NVIDIA GPU. See README.md."""

import argparse
import functools
import gc
import multiprocessing
import os

import nvidia
import torch
import transformers
from generate import decoder, gpt2, report, time_prompt, with_deepspeed

from ds_rocm_compat.cli import timing
from ds_rocm_compat.cli.timing import Work

SIZES = {"num_hidden_layers": 12, "vocab_size": 8192, "max_position_embeddings": 2048}
WIDE = {**SIZES, "hidden_size": 2048, "num_attention_heads": 32}
GPT2 = {**gpt2(24, 1024, 16, 8192), "max_position_embeddings": 2048}
LLAMA = decoder("llama", 12, 2560, 6912, 20, 20, 8192)
# Each model, and whether it may take the fused route.
MODELS = {
    "gpt2 fused": (GPT2, True),
    "gpt2 layers": (GPT2, False),
    "opt": ({**WIDE, "model_type": "opt", "ffn_dim": 8192}, True),
    "gptj": ({**gpt2(8, 4096, 16, 8192), "model_type": "gptj", "max_position_embeddings": 2048}, True),
    "llama fused": (LLAMA, True),
    "llama layers": (LLAMA, False),
    "bert": ({**SIZES, "model_type": "bert"}, True),
    "untouched": ({**decoder("gemma", 12, 1024, 4096, 8, 1, 8192), "head_dim": 128}, True),
}
WORKS = (Work(1, 100, 32), Work(8, 900, 32))
models = {}


def set_up(is_stock):
    nvidia.turn_on(is_stock)
    transformers.logging.set_verbosity_error()


def prepare(name, who):
    """In a worker, as stock and we patch the same classes. Says whether it runs."""
    settings, may_fuse = MODELS[name]
    os.environ["DS_ROCM_COMPAT_FUSED"] = str(int(may_fuse))
    models.clear(), gc.collect()
    plain = timing.random_model(settings, torch.float16)
    models["plain"] = plain = plain.bert if name == "bert" else plain
    try:
        models[who] = with_deepspeed(plain)
        return bool(run(who, time_prompt, WORKS[-1]))  # stock sizes its workspace by its first batch
    except Exception as error:
        print(f"{name}: {who} fails with {error!r}"[:200])
        return False


@torch.no_grad()
def run(who, timer, work):
    return timer(models[who], work)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: {', '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    pool = functools.partial(multiprocessing.get_context("spawn").Pool, 1, set_up)
    with pool([False]) as ours, pool([True]) as stock:
        for name in options.models or MODELS:
            ready = (
                ours.apply_async(prepare, (name, "ours")),
                name != "untouched" and stock.apply(prepare, (name, "stock")),
            )
            assert ready[0].get()
            workers = {"ours": ours, "plain": ours, **({"stock": stock} if ready[1] else {})}
            for work in WORKS:
                for what, timer in [("prompt", time_prompt), ("token", timing.time_forward)][: 1 + (name != "bert")]:
                    timers = {
                        who: functools.partial(worker.apply, run, (who, timer, work)) for who, worker in workers.items()
                    }
                    report(f"{name} ", f"{what} {work.batch} x {work.prompt} ", timing.contest(timers, options.rounds))


if __name__ == "__main__":
    main()
