"""Makes the inference-v2 engine heed a model's settings, and check each batch before it touches the KV cache.

Without it: `TypeError` from `put()`, no FP6, and wrong logits with a sliding window, rope scaling or another epsilon.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch

from ..messages import CompatError
from . import model
from .model import upstream

EMBEDDINGS = ("embed_tokens.weight", "word_embeddings.weight", "wte.weight")


def apply(factory: ModuleType) -> None:
    waiting = [upstream("model_implementations.inference_transformer_base").DSTransformerModelBase]
    for model_class in waiting:
        waiting += model_class.__subclasses__()
    for model_class in reversed(waiting):  # a subclass first, so that it wraps nothing of ours
        if model_class.__module__.endswith(".model"):
            model.mend(model_class)
    upstream("modules.heuristics").instantiate_linear = model.linear_for
    factory.HuggingFaceCheckpointEngine.parameters = _weights
    _lift_limits()
    engine_class = factory.InferenceEngineV2
    engine_class.__init__ = _with_group_and_memory(engine_class.__init__)
    engine_class.can_schedule = _can_schedule
    engine_class.put = _checked(engine_class.put)


def _lift_limits() -> None:
    """Those of upstream's kernels, which ours lack: a top-k of 1, 2, 4 or 8, and a vocabulary in multiples of 8."""
    experts = upstream("modules.implementations.moe.cutlass_multi_gemm").DSMultiGemmMoE
    supports = experts.supports_config
    experts.supports_config = staticmethod(lambda config: supports(config.copy(update={"top_k": 1})))
    activation = upstream("kernels.core_ops").CUDABiasActivation
    initialise = activation.__init__
    activation.__init__ = lambda kernel, channels, *args, **kwargs: initialise(kernel, 8, *args, **kwargs)


def _weights(checkpoint: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """With a tied head, which the files leave out."""
    embedding, has_head = None, False
    for path in checkpoint._all_ckpt_paths:
        for name, weight in checkpoint._checkpoint_load_fn(path).items():
            embedding, has_head = (
                weight if name.endswith(EMBEDDINGS) else embedding,
                has_head or name == "lm_head.weight",
            )
            if not name.endswith("rotary_emb.inv_freq"):
                yield name, weight
    if not has_head and embedding is not None and getattr(checkpoint.model_config, "tie_word_embeddings", False):
        yield "lm_head.weight", embedding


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
        engine._copied = torch.cuda.Event()

    return __init__


def _can_schedule(engine: Any, uids: Iterable[int], lengths: Iterable[int]) -> Any:
    results, states, limits = (
        upstream("scheduling_utils").SchedulingResult,
        engine._state_manager,
        engine._config.state_manager,
    )
    texts, lengths = [states.get_sequence(uid) for uid in uids], list(lengths)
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
        uids, texts = list(batch_uids), [torch.as_tensor(tokens).cpu() for tokens in batch_tokens]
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
