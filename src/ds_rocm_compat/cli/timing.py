"""Times ways of running a model against each other. The weights are random, so nothing is downloaded."""

from __future__ import annotations

import copy
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

# As XTTS samples.
SAMPLING = {"do_sample": True, "top_k": 50, "top_p": 0.85, "temperature": 0.75, "repetition_penalty": 10.0}
XTTS = {"model_type": "gpt2", "vocab_size": 1026, "n_layer": 30, "n_embd": 1024, "n_head": 16}


@dataclass(frozen=True)
class Work:
    batch: int = 1
    prompt: int = 100
    tokens: int = 64  # in each round
    beams: int = 1
    samples: bool = True


def random_model(settings: Mapping[str, Any], dtype: torch.dtype) -> Any:
    import transformers

    defaults = {"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 16384}
    config = transformers.AutoConfig.for_model(**{**defaults, **settings})
    torch.manual_seed(0)
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)  # so that rotary frequencies stay in fp32, as `from_pretrained` leaves them
    try:
        with torch.device("cuda"):
            return transformers.AutoModelForCausalLM.from_config(config).eval()
    finally:
        torch.set_default_dtype(previous)


def twin(model: Any) -> Any:
    """A copy that shares the weights."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def seconds(job: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    job()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def prompt_for(model: Any, work: Work) -> Any:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(3, model.config.vocab_size, (work.batch, work.prompt), generator=generator).cuda()


def time_forward(model: Any, work: Work, step_tokens: int = 1) -> float:
    """Seconds for one `forward` of one more token, or of a few."""
    ids, end = prompt_for(model, work), work.prompt + work.tokens
    mask, positions = ids.new_ones(work.batch, end), torch.arange(end, device="cuda").expand(work.batch, -1)
    name, cache = list(model(ids, use_cache=True).items())[1]
    steps = [
        {
            "attention_mask": mask[:, : past + step_tokens].clone(),
            "position_ids": positions[:, past : past + step_tokens].clone(),
        }
        for past in range(work.prompt, end, step_tokens)
    ]
    token = ids[:, :step_tokens].clone()

    def run() -> None:
        past = cache
        for step in steps:
            past = model(token, use_cache=True, **step, **{name: past})[1]

    return seconds(run) / len(steps)


def time_generate(model: Any, work: Work, **settings: Any) -> float:
    """Seconds for each token of `generate` after the first: what more tokens add to a call for one."""
    ids = prompt_for(model, work)
    never_ends = {"eos_token_id": model.config.vocab_size, "pad_token_id": 0}
    settings = {
        **(SAMPLING if work.samples else {"do_sample": False}),
        **never_ends,
        "num_beams": work.beams,
        **settings,
    }
    generate = functools.partial(model.generate, ids, attention_mask=torch.ones_like(ids), **settings)
    longer, shortest = (seconds(functools.partial(generate, max_new_tokens=count)) for count in (work.tokens + 1, 1))
    return (longer - shortest) / work.tokens


def contest(timers: Mapping[str, Callable[[], float]], rounds: int, warm_ups: int = 1) -> dict[str, float]:
    """Median milliseconds. The contestants alternate, since the host's speed drifts."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    with torch.no_grad():
        for _, name in itertools.product(range(warm_ups + rounds), timers):
            times[name].append(timers[name]())
    return {name: statistics.median(each[warm_ups:]) * 1000 for name, each in times.items()}


def contest_of(models: Mapping[str, Any], timer: Callable[..., float], work: Work, rounds: int) -> dict[str, float]:
    return contest({name: functools.partial(timer, model, work) for name, model in models.items()}, rounds)
