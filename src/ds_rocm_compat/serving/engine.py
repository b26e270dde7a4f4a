"""Makes the inference-v2 engine heed a model's settings, and check each batch before it touches the KV cache.

Without it: `TypeError` from `put()`, no FP6, and wrong logits with a sliding window, rope scaling or another epsilon.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch

from ..fixes.python.patching import replace
from ..messages import CompatError
from . import model, weights
from .model import upstream


def apply(factory: ModuleType) -> None:
    waiting = [upstream("model_implementations.inference_transformer_base").DSTransformerModelBase]
    for model_class in waiting:
        waiting += model_class.__subclasses__()
    for model_class in reversed(waiting):  # a subclass first, so that it wraps nothing of ours
        if model_class.__module__.endswith(".model"):
            model.mend(model_class)
    replace(upstream("modules.heuristics"), instantiate_linear=model.linear_for)
    weights.mend(factory.HuggingFaceCheckpointEngine, upstream("model_implementations.inference_policy_base"))
    _lift_limits()
    engine_class = factory.InferenceEngineV2
    replace(
        engine_class,
        __init__=_with_group_and_memory(engine_class.__init__),
        can_schedule=_one_at_a_time(_can_schedule),
        put=_one_at_a_time(_checked(engine_class.put)),
        query=_one_at_a_time(_for_one_uid(_within_limits(engine_class.query))),
        flush=_one_at_a_time(_for_one_uid(engine_class.flush)),
        get_remaining_block_capacity=_one_at_a_time(_for_one_uid(engine_class.get_remaining_block_capacity)),
    )


def _lift_limits() -> None:
    """Those of upstream's kernels, which ours lack: a top-k of 1, 2, 4 or 8, and a vocabulary in multiples of 8."""
    experts = upstream("modules.implementations.moe.cutlass_multi_gemm").DSMultiGemmMoE
    supports = experts.supports_config
    experts.supports_config = staticmethod(lambda config: supports(config.copy(update={"top_k": 1})))
    activation = upstream("kernels.core_ops").CUDABiasActivation
    initialise = activation.__init__
    activation.__init__ = lambda kernel, channels, *args, **kwargs: initialise(kernel, 8, *args, **kwargs)


def _one_at_a_time(method: Any) -> Any:
    """All batches share the engine's buffers."""

    @functools.wraps(method)
    def locked(engine: Any, *args: Any, **kwargs: Any) -> Any:
        # The current GPU is each thread's own, and a new thread has the first.
        with engine._lock, torch.cuda.device(engine._gpu):
            return method(engine, *args, **kwargs)

    return locked


def _plain(uid: Any) -> Any:
    """The engine keeps sequences in a dict, where two tensors of the same value are two keys."""
    return uid.item() if torch.is_tensor(uid) else uid


def _for_one_uid(method: Any) -> Any:
    @functools.wraps(method)
    def with_plain_uid(engine: Any, uid: Any, *args: Any, **kwargs: Any) -> Any:
        return method(engine, _plain(uid), *args, **kwargs)

    return with_plain_uid


def _within_limits(query: Any) -> Any:
    @functools.wraps(query)
    def limited_query(engine: Any, uid: int, max_request_tokens: int, max_request_blocks: Any) -> Any:
        """Grants only what `can_schedule` would."""
        states = engine._state_manager
        seen = getattr(states.get_sequence(uid), "seen_tokens", 0)
        room = engine._model.max_sequence_length - seen, engine._config.state_manager.max_ragged_batch_size
        blocks = min(int(torch.as_tensor(max_request_blocks).min()), int(states.free_blocks[0]))
        return query(engine, uid, min(max_request_tokens, *room), blocks)

    return limited_query


def _with_group_and_memory(initialise: Any) -> Any:
    @functools.wraps(initialise)
    def __init__(engine: Any, policy: Any, engine_config: Any) -> None:
        distributed = torch.distributed
        # With no launcher, DeepSpeed would look for MPI.
        if engine_config.tensor_parallel.tp_size == 1 and "RANK" not in os.environ and not distributed.is_initialized():
            distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        # Without NVIDIA's library, DeepSpeed takes the memory of the desktop and of other programs for free.
        accelerator = upstream("ragged.kv_cache").get_accelerator()
        accelerator.available_memory = lambda: torch.cuda.mem_get_info()[0]
        try:
            initialise(engine, policy, engine_config)
        finally:
            del accelerator.available_memory
        engine._copied, engine._lock, engine._gpu = torch.cuda.Event(), threading.RLock(), torch.cuda.current_device()

    return __init__


def _can_schedule(engine: Any, uids: Iterable[int], lengths: Iterable[int]) -> Any:
    results, states, limits = (
        upstream("scheduling_utils").SchedulingResult,
        engine._state_manager,
        engine._config.state_manager,
    )
    texts, lengths = [states.get_sequence(_plain(uid)) for uid in uids], list(map(int, lengths))
    seen = [text.seen_tokens if text else 0 for text in texts]
    longest, size = engine._model.max_sequence_length, engine._model.attn.kv_block_size
    # A text has the blocks that its tokens fill, or more.
    blocks = sum(-(-(past + new) // size) + -past // size for past, new in zip(seen, lengths))
    if len(texts) > limits.max_ragged_sequence_count:
        return results.BatchSequenceLimitExceeded
    if any(past + new > longest for past, new in zip(seen, lengths)):
        return results.SequenceTokenLimitExceeded
    if blocks > states.free_blocks[0]:
        return results.KVCacheLimitExceeded
    if states.n_tracked_sequences + texts.count(None) > limits.max_tracked_sequences:
        return results.EngineSequenceLimitExceeded
    return results.BatchTokenLimitExceeded if sum(lengths) > limits.max_ragged_batch_size else results.Success


def _checked(put: Any) -> Any:
    @functools.wraps(put)
    def checked_put(engine: Any, batch_uids: Iterable[int], batch_tokens: Iterable[Any], do_checks: bool = True) -> Any:
        """Even without `do_checks`: a batch that does not fit would overwrite the keys of other texts."""
        uids, texts = list(map(_plain, batch_uids)), [torch.as_tensor(tokens).cpu() for tokens in batch_tokens]
        _require_tokens(uids, texts, engine._model.vocab_size)
        scheduling = upstream("scheduling_utils")
        if (result := engine.can_schedule(uids, map(torch.numel, texts))) != scheduling.SchedulingResult.Success:
            raise scheduling.SchedulingError(result)
        # The last batch may still be on its way from the buffers that this one is about to fill.
        engine._copied.synchronize()
        logits = put(engine, uids, texts, do_checks=False).clone()  # the next batch overwrites its buffer too
        engine._copied.record()
        return logits

    return checked_put


def _require_tokens(uids: list[int], texts: list[torch.Tensor], vocabulary: int) -> None:
    if not uids or len(set(uids)) != len(uids) or len(texts) != len(uids):
        raise CompatError("put() takes one or more uids that differ, and a tensor of tokens for each.")
    if any(tokens.dim() != 1 or not tokens.numel() or tokens.is_floating_point() for tokens in texts):
        raise CompatError("put() takes each text's tokens as one row of integers, with at least one.")
    lowest, highest = map(int, torch.cat(texts).aminmax())
    if lowest < 0 or highest >= vocabulary:
        raise CompatError(f"The token {lowest if lowest < 0 else highest} is outside the vocabulary of {vocabulary}.")
