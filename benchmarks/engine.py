"""The inference-v2 engine and its kernels, on an NVIDIA GPU. See README.md."""

import argparse
import functools
import itertools
import logging
import random
import tempfile

import nvidia
import torch
import transformers
from generate import LLAMA_1B, copy_bandwidth, decoder
from timers import microseconds

from ds_rocm_compat.cli import timing
from ds_rocm_compat.ops import CORE, EXPERTS, RAGGED
from ds_rocm_compat.serving.linear import to_fp6
from ds_rocm_compat.verify.cases.ragged import Batch
from ds_rocm_compat.verify.trial import Trial

HALF = {"dtype": torch.float16, "device": "cuda"}


def serve(engine, prompts, new_tokens):
    """Greedy. Each step has a token for each running text, and fills up with parts of prompts."""
    room, waiting, running = engine._config.state_manager.max_ragged_batch_size, dict(enumerate(prompts)), {}
    left = dict.fromkeys(waiting, new_tokens)
    while waiting or running:
        batch, free = dict(running), room - len(running)
        for uid in itertools.takewhile(lambda _: free > 0, list(waiting)):  # noqa: B023
            batch[uid], rest = waiting[uid][:free], waiting.pop(uid)[free:]
            free -= len(batch[uid])
            if len(rest):
                waiting = {uid: rest, **waiting}
        for uid, token in zip(batch, engine.put(list(batch), list(batch.values())).argmax(-1).cpu().split(1)):
            if uid not in waiting:
                running[uid], left[uid] = token, left[uid] - 1
                if not left[uid]:
                    engine.flush(uid)
                    del running[uid]


def generate(model, prompts, new_tokens, size):
    """Sorted by length, so that there is little padding."""
    ordered = sorted(prompts, key=len)
    for start in range(0, len(ordered), size):
        ids = torch.nn.utils.rnn.pad_sequence(ordered[start : start + size], True, padding_side="left").cuda()
        model.generate(
            ids, attention_mask=ids.ne(0).long(), max_new_tokens=new_tokens, min_new_tokens=new_tokens, pad_token_id=0
        )


def requests(name, settings, count, longest, new_tokens, sizes, rounds):
    from deepspeed.inference.v2 import RaggedInferenceEngineConfig, build_hf_engine

    model, draw = timing.random_model(settings, torch.bfloat16), random.Random(0)
    prompts = [torch.randint(3, 30000, (draw.randint(20, longest),)) for _ in range(count)]
    limits = {"memory_config": {"mode": "allocate", "size": count * (longest + new_tokens + 64) // 64}}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        engines = {
            who: build_hf_engine(
                folder, RaggedInferenceEngineConfig(state_manager=limits, quantization=mode), logging.ERROR
            )
            for who, mode in (("ours", {}), ("ours in FP6", {"quantization_mode": "wf6af16"}))
        }
    wanted = model(prompts[0][None].cuda()).logits[0, -1].float()
    got = torch.cat([engines["ours"].put([0], [part]) for part in prompts[0].split(700)])[-1].float()
    engines["ours"].flush(0)
    assert (got - wanted).norm() < 0.1 * wanted.norm()
    jobs = {who: functools.partial(serve, engine, prompts) for who, engine in engines.items()}
    jobs |= {f"batches of {size}": functools.partial(generate, model, prompts, size=size) for size in sizes}
    for job in jobs.values():
        job(2)
    timers = {who: functools.partial(timing.seconds, functools.partial(job, new_tokens)) for who, job in jobs.items()}
    rates = {who: count * new_tokens / time * 1000 for who, time in timing.contest(timers, rounds, warm_ups=0).items()}
    best = max(rate for who, rate in rates.items() if who not in engines)
    print(
        f"{name}, {count} requests, tokens a second:",
        "; ".join(f"{who} {rate:.0f}" for who, rate in rates.items()),
        end="; ",
    )
    print(f"{rates['ours'] / best:.2f}x transformers' best", flush=True)


def paged(bandwidth, texts, tokens, heads, key_heads, size):
    t = Trial(nvidia.module(RAGGED), "flash_attn_by_atoms", "fp16", 0)
    batch, query = Batch(t, [(tokens - 1, 1)] * texts, 64), torch.randn(texts, heads * size, **HALF)
    caches = itertools.cycle(
        [torch.randn(batch.block_count, 64, 2, key_heads, size, **HALF).unbind(2) for _ in range(4)]
    )
    atoms, output, attend = batch.atoms(t, 1).cuda(), torch.empty_like(query), t.module.flash_attn_by_atoms
    time = microseconds({"ours": lambda: attend(output, query, *next(caches), atoms, size**-0.5, True)})["ours"]
    share = texts * tokens * key_heads * size * 4 / time * 1e6 / bandwidth
    print(
        f"attention, {texts} texts of {tokens}, {heads} heads on {key_heads} of {size}:",
        f"{time:.1f} us, {share:.0%} of the copy bandwidth",
    )


def fp6(tokens, outputs, inputs):
    core, weights = nvidia.module(CORE), [torch.randn(outputs, inputs, **HALF) for _ in range(8)]
    packed = itertools.cycle([(*core.preprocess_weight(values), scales) for values, scales in map(to_fp6, weights)])
    x, output, whole = (
        torch.randn(tokens, inputs, **HALF),
        torch.empty(tokens, outputs, **HALF),
        itertools.cycle([w.t() for w in weights]),
    )
    times = microseconds(
        {
            "ours": lambda: core.cuda_wf6af16_linear(output, x, *next(packed), x, outputs, tokens, inputs, 1),
            "torch": lambda: torch.mm(x, next(whole), out=output),
        }
    )
    print(
        f"FP6, {tokens} x {inputs} -> {outputs}: {times['ours']:.1f} us,",
        f"{times['torch'] / times['ours']:.2f}x torch's in fp16",
    )


def experts(rows, count, inputs, outputs):
    x, weights, output = (
        torch.randn(*shape, **HALF) for shape in ((rows, inputs), (count, inputs, outputs), (rows, outputs))
    )
    counts = (torch.randperm(max(rows, count))[:rows] % count).bincount(minlength=count).cuda()
    ends, multiply = counts.cumsum(0), nvidia.module(EXPERTS).moe_gemm
    times = microseconds(
        {
            "ours": lambda: multiply(output, x, weights, None, ends, 6),
            "loop": lambda: [part @ weights[index] for index, part in enumerate(x.split(counts.tolist())) if len(part)],
        }
    )
    print(
        f"{count} experts, {rows} x {inputs} -> {outputs}: {times['ours']:.1f} us,",
        f"{times['loop'] / times['ours']:.2f}x a loop in torch",
    )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels-only", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    nvidia.turn_on()
    bandwidth = copy_bandwidth()
    print(
        f"{torch.cuda.get_device_name()}, which copies {bandwidth / 1e12:.2f} TB/s;",
        f"transformers {transformers.__version__}",
    )
    for shape in (
        (32, 4000, 32, 8, 64),
        (32, 4000, 32, 8, 128),
        (32, 4000, 32, 32, 128),
        (7, 9000, 28, 4, 128),
        (200, 300, 9, 3, 64),
    ):
        paged(bandwidth, *shape)
    for shape in (
        (1, 14336, 4096),
        (1, 4096, 14336),
        (1, 18944, 3584),
        *((n, 14336, 4096) for n in (4, 8, 16, 17, 512)),
    ):
        fp6(*shape)
    for shape in (
        *((n, 8, 4096, 28672) for n in (2, 8, 16, 128, 256, 1536)),
        *((n, 60, 2048, 2816) for n in (4, 256, 480, 3072)),
    ):
        experts(*shape)
    if not options.kernels_only:
        requests("Llama of 1B", LLAMA_1B, 64, 2000, 128, (64, 32), options.rounds)
        requests("Qwen2 of 0.5B", decoder("qwen2", 24, 896, 4864, 14, 2, 151936), 5, 300, 48, (5,), options.rounds)


if __name__ == "__main__":
    main()
