"""One call of a body's `forward`, on the kernels."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from . import kv_buffers
from .blocks import part, weight_of
from .families import Family
from .kv_cache import KVCache, new_cache, parameter_names, tokens_in, with_layers
from .plan import Plan
from .stack import Angles, CacheGroup, Frequencies, Stack, require

SERVED = frozenset(
    "input_ids inputs_embeds past_key_values cache attention_mask position_ids cache_position token_type_ids "
    "use_cache output_hidden_states return_dict".split()
)
_every_module = torch.nn.modules.module


def given_arguments(body: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """By name, without those that are None."""
    names = parameter_names(body)
    given = {name: value for name, value in (*zip(names, args), *kwargs.items()) if value is not None}
    is_malformed = len(args) > len(names) or (args and not kwargs.keys().isdisjoint(names[: len(args)]))
    return {} if is_malformed else given


def new_tokens(given: dict[str, Any]) -> int:
    """How many this call adds to each text. 0 if it is not a call that we know."""
    tokens: Any = given.get("input_ids", given.get("inputs_embeds"))
    is_known = (
        ("input_ids" in given) != ("inputs_embeds" in given)
        and not ("past_key_values" in given and "cache" in given)
        and type(tokens) is Tensor
        and tokens.dim() == (2 if "input_ids" in given else 3)
        and tokens.shape[0] > 0
    )
    return int(tokens.shape[1]) if is_known else 0


def _autocast_dtype() -> torch.dtype | None:
    if not torch.is_autocast_enabled():
        return None
    return torch.get_autocast_dtype("cuda") if hasattr(torch, "get_autocast_dtype") else torch.get_autocast_gpu_dtype()


class Step:
    """Making one, or running it, raises Unsupported while the caller's cache still has the same contents."""

    def __init__(self, family: Family, body: Any, given: dict[str, Any]) -> None:
        self.family, self.body, self.given = family, body, given
        self.past = given.get("cache", given.get("past_key_values"))
        self.past_tokens = tokens_in(self.past)
        self.batch, self.tokens = given["input_ids" if "input_ids" in given else "inputs_embeds"].shape[:2]
        self.mask = given.get("attention_mask")
        self.autocast = _autocast_dtype()

    def check(self, plan: Plan) -> Stack:
        given, config = self.given, vars(self.body.config)
        require(plan.stack, plan.rejection)
        assert plan.stack
        require(not torch.is_grad_enabled(), "gradients are on; use `torch.no_grad()`")
        require(not torch.cuda.is_current_stream_capturing() and not torch.jit.is_tracing(), "it is being recorded")
        require(not _every_module._global_forward_hooks and not _every_module._global_forward_pre_hooks, "of a hook")
        others = [name for name in given.keys() - SERVED if given[name] is not False or name != "output_attentions"]
        require(not others, f"of the argument {others and others[0]}")
        attentions = given.get("output_attentions", config.get("output_attentions", config.get("_output_attentions")))
        require(not attentions, "of the setting output_attentions")
        require(given.get("use_cache", config.get("use_cache")) is True, "use_cache is off")
        self.every_layer = given.get("output_hidden_states", config.get("output_hidden_states"))
        require(self.every_layer in (True, False, None), "only some hidden states are asked for")
        require(not self.every_layer or config.get("tie_last_hidden_states") in (None, True), "of a hidden state")
        self.as_dict = bool(given.get("return_dict", config.get("return_dict", True)))
        require(self.past_tokens < plan.longest_text, "this transformers has no one meaning for a sliding window")
        mask = self.mask
        require(mask is None or (type(mask) is Tensor and mask.dim() == 2), "the mask is not a 2-D tensor")
        if self.tokens > 1:
            self._check_prompt(plan, plan.stack)
        self.computes_rotary = plan.computes_rotary
        return plan.stack

    def _check_prompt(self, plan: Plan, stack: Stack) -> None:
        length, positions = self.past_tokens + self.tokens, self.given.get("position_ids")
        require(plan.serves_prompts, "its attention is not plain")
        require(self.batch * self.tokens <= stack.most_prompt_rows, "the prompt is long")
        # Some releases heed a window in a prompt, but not for a single token.
        require(length < (getattr(self.body.config, "sliding_window", None) or length + 1), "the text fills a window")
        if self.mask is None:
            require(positions is None or (positions.diff() == 1).all(), "the positions may mark packed texts")
        elif self.mask.shape == (self.batch, length) and self.mask.all():
            self.mask = None  # as transformers does, since torch's fastest attention takes no mask
        if not self.past_tokens and self.past is not None:
            KVCache(self.past)  # refuses one that we could not fill

    def run(self, stack: Stack, form_of_cache: type) -> Any:
        cache = self._read_cache(stack)
        groups, (*earlier, last) = self._compute(stack, cache)
        if not self.past_tokens:
            empty = new_cache(form_of_cache, self.body.config) if self.past is None else self.past
            cache = KVCache(with_layers(empty, self._no_tokens(stack)))
        kv_buffers.append_tokens(cache, stack, groups, self.tokens)
        output_class = getattr(sys.modules[type(self.body).__module__], self.family.output)
        output = output_class(last, cache.past, (*earlier, last) if self.every_layer else None)
        return output if self.as_dict else output.to_tuple()

    def rehearse(self, stack: Stack) -> Tensor:
        """The last hidden state. The tokens are not added to the cache."""
        return self._compute(stack, self._read_cache(stack))[1][-1]

    def _read_cache(self, stack: Stack) -> KVCache:
        """An empty one of the caller's is not touched until the step has been computed."""
        return KVCache(self.past if self.past_tokens else with_layers((), self._no_tokens(stack)))

    def _no_tokens(self, stack: Stack) -> list[Tensor]:
        return kv_buffers.no_tokens(stack, self.batch, self.autocast or stack.dtype)

    def _compute(self, stack: Stack, cache: KVCache) -> tuple[list[CacheGroup], list[Tensor]]:
        hidden, rotary = self._embed(stack)
        require(self.autocast or hidden.dtype == stack.dtype, "the embeddings are of another dtype than the weights")
        groups = kv_buffers.claim_room(cache, stack, self.batch, self.tokens)
        *earlier, last = stack.step(
            hidden, groups, self.past_tokens, self._weights_of, rotary, self.mask, self.every_layer, self.autocast
        ).unbind()
        if not stack.norms_the_result(self.autocast):
            last = getattr(self.body, self.family.final_norm)(last)
        return groups, [hidden, *earlier, last]

    def _embed(self, stack: Stack) -> tuple[Tensor, Angles | Frequencies | None]:
        """With the model's own modules, which apps replace."""
        body, family, given = self.body, self.family, self.given
        hidden = (
            given["inputs_embeds"] if "inputs_embeds" in given else getattr(body, family.embedding)(given["input_ids"])
        )
        positions = given.get("position_ids")
        if positions is None and "cache_position" in given and "cache_position" in parameter_names(body):
            positions = given["cache_position"][None]
        if positions is None:
            positions = torch.arange(self.past_tokens, self.past_tokens + self.tokens, device=stack.device)[None]
        require(
            positions.shape in ((1, self.tokens), (self.batch, self.tokens)), "position_ids has an unexpected shape"
        )
        if not family.position_embedding:
            return hidden, self._rotary(hidden, positions, stack)
        hidden = hidden + getattr(body, family.position_embedding)(positions)
        if "token_type_ids" in given:
            hidden = hidden + getattr(body, family.embedding)(given["token_type_ids"].view(-1, self.tokens))
        return getattr(body, family.embedding_dropout)(hidden), None

    def _rotary(self, hidden: Tensor, positions: Tensor, stack: Stack) -> Angles | Frequencies:
        if module := getattr(self.body, "rotary_emb", None):
            if self.computes_rotary and positions.dtype == torch.int64:
                return Frequencies(module.inv_freq, module.attention_scaling, positions)
            return Angles(*module(hidden, positions))
        # Older releases have one in each layer. They agree, but dynamic ones have a state to keep up.
        modules = [part(block, self.family.attention).rotary_emb for block in self.body._modules[self.family.blocks]]
        values = hidden.to(self.autocast or stack.dtype)
        takes_positions = _takes_positions(modules[0].__class__)
        for module in modules if "Dynamic" in type(modules[0]).__name__ else modules[:1]:
            angles = (
                module(values, positions) if takes_positions else module(values, seq_len=self.past_tokens + self.tokens)
            )
        return Angles(*(angles if takes_positions else (table.flatten(0, -2)[positions] for table in angles)))

    def _weights_of(self, layer: int, product: int) -> list[Tensor]:
        block = self.body._modules[self.family.blocks]._modules[str(layer)]
        return [weight_of(part(block, path)) for path in self.family.products[product]]


@functools.cache
def _takes_positions(rotary_class: Any) -> bool:
    return "position_ids" in inspect.signature(rotary_class.forward).parameters
