"""Our loop under `generate`. transformers prepares the call, and keeps every one that the loop does not support."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...builders.loading import OwnBuilder
from ..hf import generation
from ..hf.generation import Forwards
from ..hf.library_code import is_library_code
from ..unsupported import Unsupported, require
from . import sampler_check
from .bound import BoundMethod, is_out_of_memory
from .forward import PLEASE_REPORT, FusedForward
from .lm_head import is_causal_lm
from .lookahead import HeadChecks, Lookahead
from .rules import MAX_LENGTH, Rules, kind_of, read_rules
from .sampler import Sampler

# With one of these, `generate` has more to do than it would do for a loop that it is given.
NEED_ITS_OWN_LOOP = ("tokenizer", "assistant_model", "assistant_tokenizer", "custom_generate", "trust_remote_code")
MOST_POSITIONAL = 4  # arguments of `generate`, before those that we must see


def bind_loop(model: Any) -> None:
    if name := generation.loop_method(model):
        (FusedGenerate if name == "generate" else FusedSample).bind(model, name)


class _Loop(BoundMethod):
    def __init__(self, model: Any, name: str) -> None:
        super().__init__(model, name)
        self._head_checks = HeadChecks()
        self._checked_rules: set[object] = set()

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Sequence[Any],
        stopping_criteria: Sequence[Any],
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        """As transformers' method of this name."""
        model = self.module
        try:
            require(not (self.why_off or synced_gpus or torch.compiler.is_compiling()), "it is turned off")
            require(is_library_code(type(model)._sample), "the model has a loop of its own")
            require(generation.asks_only_for_tokens(model, generation_config, model_kwargs), "it asks for more")
            is_plain = type(input_ids) is Tensor and input_ids.is_cuda and input_ids.dtype == torch.int64
            require(
                is_plain and input_ids.dim() == 2 and len(input_ids), "the prompt is not a batch of tokens on the GPU"
            )
            rules = read_rules(logits_processor, stopping_criteria, generation_config, len(input_ids))
            body, forward, kernels = _fused_body(model)
            self._check_sampler(kernels, rules, logits_processor, input_ids)
        except Unsupported:
            given = input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer
            return type(model)._sample(model, *given, **model_kwargs)
        forwards, sampler = Forwards(model, generation_config, model_kwargs), Sampler(kernels, rules, input_ids)
        # Ranks must not run ahead, as one that did would wait for the others at the end of the text.
        has_known_head = forward.ranks is None and is_causal_lm(forward.usable_snapshot().family, model, body)
        ahead = Lookahead(model, body, forward, self._head_checks, forwards, sampler) if has_known_head else None
        sampler.draw(forwards.prefill(input_ids))
        try:
            with forwards.decoding():
                _decode(forwards, ahead, sampler, streamer, stopping_criteria)
        finally:
            if ahead:
                ahead.close()
        if streamer is not None:
            streamer.end()
        return forwards.result(sampler.sequences)

    def _check_sampler(self, kernels: Any, rules: Rules, processors: Sequence[Any], prompt: Tensor) -> None:
        kind = prompt.device, len(prompt) > 1, rules.samples, *map(type, processors)
        if kind in self._checked_rules:
            return
        try:
            fault = (
                ""
                if sampler_check.agrees(kernels, rules, processors, prompt)
                else "chose other tokens than transformers"
            )
        except RuntimeError as error:
            require(not is_out_of_memory(error), "the next call tries again")
            fault = f"failed with {error!r}"
        if fault:
            self.why_off = f"our sampler {fault}; {PLEASE_REPORT}"
            self.warn_once(f"{type(self.module).__name__} runs transformers' loop, because {self.why_off}")
            raise Unsupported(self.why_off)
        self._checked_rules.add(kind)


def _fused_body(model: Any) -> tuple[Any, FusedForward, Any]:
    for body in model.modules():
        if isinstance(forward := vars(body).get("forward"), FusedForward):
            if forward.ranks is not None and not forward.why_off:  # all draw alike, whichever of them has a hook
                return body, forward, OwnBuilder().load()
            decoder = forward.usable_snapshot().decoder
            assert decoder
            return body, forward, decoder.kernels
    raise Unsupported("it has no fused body")


def _decode(
    forwards: Forwards, ahead: Lookahead | None, sampler: Sampler, streamer: Any, criteria: Sequence[Any]
) -> None:
    """The first token has been drawn. The host prepares each next one before it waits for the last."""
    reminders = [criterion for criterion in criteria if kind_of(criterion) == MAX_LENGTH]
    most_positions = (reminders and reminders[0].max_position_embeddings) or math.inf
    while True:
        is_last, inputs = sampler.length >= sampler.rules.longest, None
        if not is_last and ahead:
            ahead.start()
        elif not is_last and forwards.may_prepare_ahead:
            inputs = forwards.prepare(sampler.sequences)
        tokens, have_ended = sampler.wait()
        if streamer is not None:
            streamer.put(torch.tensor(tokens, device="cpu"))
        if sampler.length > most_positions:
            reminders[0](sampler.sequences, None)  # it warns that the model was not made for this length
            most_positions = math.inf
        if is_last or have_ended:
            return
        if stretch := ahead and ahead.accept():
            sampler.draw(stretch.logits, stretch.soft_cap)
            continue
        logits = forwards.run(inputs or forwards.prepare(sampler.sequences))
        if ahead:
            ahead.compare(logits)
        sampler.draw(logits)


class FusedSample(_Loop):
    """Stands for `_sample`, in the releases that look it up on the model."""

    __call__ = _Loop._sample


class _OtherMode(Exception):
    pass


class FusedGenerate(_Loop):
    """Stands for `generate`, and passes the loop as its `custom_generate`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, own = self.module, self.__wrapped__
        is_ours = (
            not (self.why_off or torch.compiler.is_compiling())
            and generation.loop_method(model) == "generate"  # a pickle may come from another release
            and is_library_code(type(model).generate)
            and len(args) <= MOST_POSITIONAL
            and all(kwargs.get(name) is None for name in NEED_ITS_OWN_LOOP)
            and (kwargs.get("num_beams") or 1) == 1
            and not (kwargs.get("cache_implementation") or kwargs.get("prompt_lookup_num_tokens"))
        )
        if not is_ours:
            return own(*args, **kwargs)
        # A loop that is passed in gets neither the streamer nor `synced_gpus`. We also stream the prompt, once the
        # call is sure to go on.
        dropped = model._extract_generation_mode_kwargs(
            None, {}, kwargs.get("synced_gpus"), None, kwargs.get("streamer")
        )

        def loop(_: Any, /, input_ids: Tensor, generation_config: Any, **others: Any) -> Any:
            if generation.library().GENERATION_MODES_MAPPING[generation_config.get_generation_mode()] != "_sample":
                raise _OtherMode
            if "streamer" in dropped:
                dropped["streamer"].put(input_ids.cpu())
            return self._sample(input_ids, generation_config=generation_config, **dropped, **others)

        try:
            return own(*args, **{**kwargs, "custom_generate": loop, "streamer": None})
        except _OtherMode:
            pass  # which only the prepared configuration shows
        return own(*args, **kwargs)
