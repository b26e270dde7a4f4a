"""Shows that DeepSpeed's layers equal a body's own blocks, before the body is changed.

The blocks must be what their configuration makes. Then a miniature of that configuration, with two layers, fewer
heads and random weights, is run with its own blocks and with DeepSpeed's.
"""

from __future__ import annotations

import copy
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..hf.interface import attention_implementation, cache_name
from ..hf.library_code import runs_its_own_code
from ..hf.twins import constants, weightless_twin
from ..precision import DTYPES, allowed_difference, difference
from ..unsupported import require
from .families import LayerFamily, blocks_of
from .layer import MASK_NAMES, Manners, parameters_of

VOCABULARY, TOKENS = 32, 10
ALLOWED_IN_FP32 = 2e-4
NOT_SETTINGS = ("training", "gradient_checkpointing", "_gradient_checkpointing_func", "forward")


def require_blocks_as_configured(family: LayerFamily, body: Any) -> None:
    implementation = attention_implementation(body.config)
    require(implementation in ("eager", "sdpa", "flash_attention_2"), f"its attention is {implementation}")
    wanted, found = _replaced_modules(family, weightless_twin(body)), _replaced_modules(family, body)
    for path in wanted | found:
        is_same = path in wanted and path in found and _description(wanted[path]) == _description(found[path])
        require(
            is_same and _has_constants_of(found[path], wanted[path]), f"{path} is not as its configuration makes it"
        )
        require(runs_its_own_code(found[path]), f"{path} has a hook, or another forward")


def _replaced_modules(family: LayerFamily, body: Any) -> dict[str, nn.Module]:
    """The blocks, and the rotary module, whose results DeepSpeed's layers compute for themselves."""
    parts = {f"block {index}": block for index, block in enumerate(blocks_of(family, body))}
    parts |= {name: module for name, module in body.named_children() if name == "rotary_emb"}
    return {
        path: module
        for name, part in parts.items()
        for path, module in part.named_modules(prefix=name, remove_duplicate=False)
    }


def _description(module: nn.Module) -> object:
    settings = {name: value for name, value in vars(module).items() if type(value) in (bool, int, float, str)}
    weights = {name: (type(weight), weight.shape) for name, weight in module.named_parameters(recurse=False)}
    public = {name: settings[name] for name in settings if name[0] != "_" and name not in NOT_SETTINGS}
    functions = {name: _code_of(value) for name, value in vars(module).items() if callable(value)}
    return type(module), weights, public, {name: code for name, code in functions.items() if name not in NOT_SETTINGS}


def _code_of(function: Any) -> object:
    if isinstance(function, functools.partial):
        return _code_of(function.func), function.args, function.keywords
    return getattr(function, "__code__", function)


def _has_constants_of(module: nn.Module, twin: nn.Module) -> bool:
    """Its buffers and plain tensors, which may have been through 16 bits."""
    found, wanted = ({name: holder[name] for holder, name in constants(each)} for each in (module, twin))

    def is_equal(own: Tensor, original: Tensor) -> bool:
        if own.shape != original.shape or not own.is_floating_point():
            return bool(own.cpu().equal(original))
        return any(torch.allclose(own.cpu().float(), original.to(dtype).float(), atol=1e-12) for dtype in DTYPES)

    return found.keys() == wanted.keys() and all(is_equal(found[name], wanted[name]) for name in found)


@torch.no_grad()  # type: ignore[untyped-decorator]
def prove(
    family: LayerFamily, body: Any, dtype: torch.dtype, inject: Callable[[Any, torch.dtype, Manners], None]
) -> Manners:
    """Raises Unsupported if the layers differ."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        plain, ids = _miniature(family, body), torch.randint(3, VOCABULARY, (2, TOKENS))
    manners, wanted = _manners(family, plain, ids), _results(family, plain, ids)
    for each in dict.fromkeys((torch.float32, dtype)):
        injected = copy.deepcopy(plain).to("cuda", each)
        inject(injected, each, manners)
        error = difference(_results(family, injected, ids.cuda()), wanted)
        allowed = allowed_difference([each], in_fp32=ALLOWED_IN_FP32)
        require(
            error <= allowed, f"DeepSpeed's layers differ from its own by {error:.2g}{_unusual_settings(body.config)}"
        )
    return manners


def _miniature(family: LayerFamily, body: Any) -> Any:
    config = copy.deepcopy(body.config)
    names = ("hidden_size", "num_attention_heads", "num_key_value_heads", "word_embed_proj_dim", family.inner_width)
    sizes = {name: size for name in names if (size := getattr(config, name, None))}
    common = math.gcd(*sizes.values())
    factor = max(n for n in range(1, max(sizes["num_attention_heads"] // 2, 1) + 1) if common % n == 0)
    changes: dict[str, Any] = {name: size // factor for name, size in sizes.items()}
    changes |= {"num_hidden_layers": 2, "vocab_size": VOCABULARY, "pad_token_id": 1, "pruned_heads": {}}
    if hasattr(config, "attention_layers"):  # GPT-Neo
        changes |= {"attention_layers": ["global", "local"], "window_size": 3}
    if attention_implementation(config) == "flash_attention_2":  # which does not run on the CPU
        changes["_attn_implementation"] = "eager"
    for name, value in changes.items():
        setattr(config, name, value)
    made = type(body)(config).float().eval()
    for module in made.modules():
        for name, weight in module.named_parameters(recurse=False):
            # Small embeddings show a wrong epsilon, and no bias is 0 and no gain is 1.
            scale = 0.05 if isinstance(module, nn.Embedding) else 0.2 if weight.dim() == 1 else config.hidden_size**-0.5
            weight.copy_((torch.randn_like(weight) * scale + (weight.dim() == 1 and name == "weight")).bfloat16())
    return made


def _manners(family: LayerFamily, plain: Any, ids: Tensor) -> Manners:
    """Shows the first block a mask that hides nothing, and sees whether the last token reaches the first."""
    block, outputs = blocks_of(family, plain)[0], []

    def unmask(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        given = dict(zip(parameters_of(module.__class__), args)) | kwargs
        return (), given | {MASK_NAMES[0]: torch.zeros(len(ids), 1, TOKENS, TOKENS, device="cpu")}

    with block.register_forward_hook(lambda module, args, output: outputs.append(output)):
        plain(ids)
        if family.is_decoder and "alibi" not in parameters_of(block.__class__):
            with block.register_forward_pre_hook(unmask, with_kwargs=True):
                plain(ids), plain(torch.cat([ids[:, :-1], ids[:, -1:] - 1], 1))
    returns_tensor = isinstance(outputs[0], Tensor)
    starts = [(output if returns_tensor else output[0])[:, 0] for output in outputs[-2:]]
    return Manners(family.is_decoder, returns_tensor, always_causal=bool(torch.allclose(starts[0], starts[-1])))


def _results(family: LayerFamily, model: Any, ids: Tensor) -> Tensor:
    """The real tokens' hidden states, of a padded text. A decoder takes it in parts."""
    mask, states, cache = torch.ones_like(ids), [], None
    mask[1, 2:4] = 0
    if not family.is_decoder:
        return model(ids, attention_mask=mask)[0][mask.bool()]
    positions = mask.cumsum(1) - 1
    for start, end in ((0, 6), (6, 7), (7, 9), (9, TOKENS)):
        arguments = {"attention_mask": mask[:, :end], cache_name(model): cache, "use_cache": True}
        if "position_ids" in inspect.signature(model.forward).parameters:
            arguments["position_ids"] = positions[:, start:end]
        state, cache = model(ids[:, start:end], **arguments)[:2]
        states.append(state)
    return torch.cat(states, 1)[mask.bool()]


def _unusual_settings(config: Any) -> str:
    usual = vars(type(config)())
    found = [
        f"{name}={value}"
        for name, value in vars(config).items()
        if type(usual.get(name)) in (bool, str) and name[0] != "_" and value != usual[name]
    ]
    return f" (it has {', '.join(found)})" if found else ""
