"""One call of a body's `forward`, on the kernels."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from ..hf.interface import leaves_embeddings_unscaled, looks_for_packing, make_output, parameter_names
from ..hf.kv_cache import KVCache, new_cache, tokens_in, with_layers
from ..precision import autocast_dtype
from ..ranks import sum_over
from ..unsupported import Unsupported, require
from . import kv_buffers, self_check
from .decoder import Context, Decoder, Inputs
from .snapshot import Snapshot
from .spec import Rope

SUPPORTED = frozenset(
    "input_ids inputs_embeds past_key_values cache attention_mask position_ids cache_position token_type_ids "
    "use_cache output_hidden_states return_dict".split()
)
SPLIT_ELSEWHERE = "it was not split by `init_inference` with `replace_with_kernel_inject=True`"
_every_module = torch.nn.modules.module


def given_arguments(body: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """By name, without those that are None."""
    names = parameter_names(body)
    given = {name: value for name, value in (*zip(names, args), *kwargs.items()) if value is not None}
    is_malformed = len(args) > len(names) or (args and not kwargs.keys().isdisjoint(names[: len(args)]))
    return {} if is_malformed else given


def new_tokens(given: dict[str, Any]) -> int:
    """How many this call adds to each sequence. 0 if it is not a call that we know."""
    tokens: Any = given.get("input_ids", given.get("inputs_embeds"))
    is_known = (
        ("input_ids" in given) != ("inputs_embeds" in given)
        and not ("past_key_values" in given and "cache" in given)
        and type(tokens) is Tensor
        and tokens.dim() == (2 if "input_ids" in given else 3)
        and tokens.shape[0] > 0
    )
    return int(tokens.shape[1]) if is_known else 0


class Call:
    """Making one, or running it, raises Unsupported while the caller's cache still has the same contents."""

    def __init__(self, body: Any, given: dict[str, Any], ranks: Any = None) -> None:
        self.body, self.given, self._ranks = body, given, ranks
        self.past = given.get("cache", given.get("past_key_values"))
        self.past_tokens = tokens_in(self.past)
        self.batch, self.tokens = given["input_ids" if "input_ids" in given else "inputs_embeds"].shape[:2]
        self.mask = given.get("attention_mask")
        self.autocast = autocast_dtype()

    def check(self, snapshot: Snapshot) -> Decoder:
        given, config = self.given, vars(self.body.config)
        require(snapshot.decoder, snapshot.rejection)
        assert snapshot.decoder
        self.snapshot, self.decoder, self.family = snapshot, snapshot.decoder, snapshot.family
        require(self.decoder.is_split == (self._ranks is not None), SPLIT_ELSEWHERE)
        require(not torch.is_grad_enabled(), "gradients are on; use `torch.no_grad()`")
        is_recorded = torch.cuda.is_current_stream_capturing() or torch.jit.is_tracing()
        require(not is_recorded, "the call is being captured in a graph, or traced")
        has_hooks = _every_module._global_forward_hooks or _every_module._global_forward_pre_hooks
        require(not has_hooks, "a forward hook is registered for all modules; remove it")
        others = [name for name in given.keys() - SUPPORTED if given[name] is not False or name != "output_attentions"]
        if others:
            raise Unsupported(f"the kernels do not support the argument {others[0]}; leave it out")
        attentions = given.get("output_attentions", config.get("output_attentions", config.get("_output_attentions")))
        require(not attentions, "its config sets output_attentions; turn that off")
        require(given.get("use_cache", config.get("use_cache")) is True, "the KV cache is off; pass `use_cache=True`")
        self.every_layer = given.get("output_hidden_states", config.get("output_hidden_states"))
        require(self.every_layer in (True, False, None), "output_hidden_states picks some layers; set it to True")
        is_tied = not self.every_layer or config.get("tie_last_hidden_states") in (None, True)
        require(is_tied, "its config turns off tie_last_hidden_states; turn that on")
        self.as_dict = bool(given.get("return_dict", config.get("return_dict", True)))
        require(
            self.past_tokens < snapshot.longest_sequence,
            "the sequence has outgrown the sliding window; upgrade transformers, and use SDPA attention",
        )
        mask = self.mask
        require(
            mask is None or (type(mask) is Tensor and mask.dim() == 2),
            "attention_mask is not a tensor of [batch, tokens]",
        )
        self._cache_position = given.get("cache_position") if "cache_position" in parameter_names(self.body) else None
        if self._cache_position is not None:
            continues = self._cache_position.tolist() == [*range(self.past_tokens, self.past_tokens + self.tokens)]
            require(continues, "cache_position does not continue the cache; leave it out, and pass position_ids")
        if self.tokens > 1:
            self.is_prefill = self.decoder.is_prefill(self.tokens, self.past_tokens)
            self._check_prompt()
        return self.decoder

    def _check_prompt(self) -> None:
        length = self.past_tokens + self.tokens
        positions: Any = self.given.get("position_ids")
        require(self.snapshot.supports_prompts, "its attention is not plain")
        require(self.batch * self.tokens <= self.decoder.most_prompt_rows, "the prompt is long")
        # Some releases apply a window in a prompt, but not for a single token.
        require(length < (getattr(self.body.config, "sliding_window", None) or length + 1), "the prompt fills a window")
        if self.mask is None:
            may_be_packed = positions is not None and looks_for_packing(self.past_tokens)
            require(not may_be_packed or (positions.diff() == 1).all(), "the positions may mark packed sequences")
        elif self.is_prefill and self.mask.shape == (self.batch, length) and self.mask.all():
            self.mask = None  # as transformers does, since torch's fastest attention takes no mask
        if not self.past_tokens and self.past is not None:
            KVCache(self.past)  # refuses one that we could not fill

    def run(self, form_of_cache: type) -> Any:
        cache = self._read_cache()
        inputs = self._inputs(cache)
        *earlier, last = self.decoder.run(self._with_all_ranks(inputs), self.every_layer)
        last = self._normed(last)
        if not self.past_tokens:
            empty = new_cache(form_of_cache, self.body.config) if self.past is None else self.past
            cache = KVCache(with_layers(empty, self._no_tokens()))
        kv_buffers.append_tokens(cache, self.decoder, inputs.context.cache, self.tokens)
        output_class = getattr(sys.modules[type(self.body).__module__], self.family.output)
        output = make_output(
            output_class, (last, cache.past, (inputs.hidden, *earlier, last) if self.every_layer else None)
        )
        return output if self.as_dict else output.to_tuple()

    def rehearse(self) -> self_check.Finding:
        """Runs it under the self-check. The tokens are not added to the cache, and no other rank takes part."""
        inputs = self._inputs(self._read_cache())
        last, fault = self_check.run_and_check(self.decoder, *self.snapshot.spec_of(self.body), inputs)
        return self_check.Finding(self._normed(last).float().cpu(), fault)

    def rehearse_with_all_ranks(self) -> Tensor:
        (last,) = self.decoder.run(self._with_all_ranks(self._inputs(self._read_cache())))
        return self._normed(last).float().cpu()

    def _with_all_ranks(self, inputs: Inputs) -> Inputs:
        return (
            inputs if self._ranks is None else inputs._replace(sum_over_ranks=functools.partial(sum_over, self._ranks))
        )

    def positions(self) -> Tensor:
        positions = self.given.get("position_ids")
        if positions is None and self._cache_position is not None:
            positions = self._cache_position[None]
        if positions is None:
            positions = torch.arange(self.past_tokens, self.past_tokens + self.tokens, device=self.decoder.device)[None]
        require(
            positions.shape in ((1, self.tokens), (self.batch, self.tokens)), "position_ids has an unexpected shape"
        )
        return positions

    def _read_cache(self) -> KVCache:
        """An empty one of the caller's is not touched until the call has been computed."""
        return KVCache(self.past if self.past_tokens else with_layers((), self._no_tokens()))

    def _no_tokens(self) -> list[Tensor]:
        return kv_buffers.no_tokens(self.decoder, self.batch, self.autocast or self.decoder.dtype)

    def _inputs(self, cache: KVCache) -> Inputs:
        hidden, ropes = self._embed()
        require(
            self.autocast or hidden.dtype == self.decoder.dtype, "the embeddings have another dtype than the weights"
        )
        groups = kv_buffers.claim_room(cache, self.decoder, self.batch, self.tokens)
        return Inputs(hidden, Context(groups, self.past_tokens, ropes, self.mask), self.autocast)

    def _normed(self, last: Tensor) -> Tensor:
        return (
            last if self.decoder.norms_the_result(self.autocast) else getattr(self.body, self.family.final_norm)(last)
        )

    def _embed(self) -> tuple[Tensor, list[Rope]]:
        body, family, given, length = self.body, self.family, self.given, self.past_tokens + self.tokens
        hidden = (
            given["inputs_embeds"] if "inputs_embeds" in given else self._look_up(family.embedding, given["input_ids"])
        )
        if leaves_embeddings_unscaled(body):
            hidden = hidden * torch.tensor(body.config.hidden_size**0.5, dtype=hidden.dtype, device="cpu")
        positions = self.positions()
        if not family.position_embedding:
            return hidden, [rope.at(body, hidden, positions, length, self.autocast) for rope in self.snapshot.ropes]
        hidden = hidden + self._look_up(family.position_embedding, positions)
        if "token_type_ids" in given:
            hidden = hidden + self._look_up(family.embedding, given["token_type_ids"].view(-1, self.tokens))
        return (hidden if self.snapshot.skips_dropout else getattr(body, family.embedding_dropout)(hidden)), []

    def _look_up(self, embedding: str, indices: Tensor) -> Tensor:
        """Apps replace these modules. For a plain one, the call would take longer than its kernel."""
        if embedding in self.snapshot.plain_embeddings:
            return torch.embedding(self.body._modules[embedding]._parameters["weight"], indices)
        return getattr(self.body, embedding)(indices)
