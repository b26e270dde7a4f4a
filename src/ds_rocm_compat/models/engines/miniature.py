"""A stand-in for a model of any family: its own modules, with only the first few blocks and with random weights.

It keeps the model's width and head counts, since those decide how a weight is split.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..unsupported import Unsupported

BATCH, TOKENS = 3, 7
POOL = 1_000_003  # random numbers, which each weight repeats. A prime, so that no two rows are equal


def miniature_of(model: Any, dtype: torch.dtype, with_depth: bool) -> Any:
    """On the current GPU, and the same on every rank. `with_depth` also cuts the configuration's count of layers."""
    depths = {blocks: _depth_that_has_every_kind(blocks) for blocks in _block_lists(model)}
    copies: dict[int, Any] = {id(block): None for blocks, depth in depths.items() for block in blocks[depth:]}
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(POOL, generator=generator, device="cpu").to("cuda", dtype)
    for index, (name, weight) in enumerate(_kept_weights(model, copies)):
        if weight.is_floating_point():
            copies[id(weight)] = nn.Parameter(_random_like(weight, name, pool.roll(index * 7919)), False)
    made = copy.deepcopy(model, copies)
    for blocks, depth in depths.items():
        del copies[id(blocks)][depth:]
    for config in _configs(made):
        # Fused kernels may need 16 bits, and end the process when a wrong split gives them no heads.
        vars(config)["_experts_implementation_internal"] = "eager"
        if not _has_flash_modules(made):
            vars(config)["_attn_implementation_internal"] = "eager"
        for blocks, depth in depths.items() if with_depth else ():
            _cut_depth(config, len(blocks), depth)
    return made.to("cuda", dtype).eval()


def _block_lists(module: nn.Module) -> Iterator[nn.ModuleList]:
    for child in module.children():
        yield from [child] if isinstance(child, nn.ModuleList) else _block_lists(child)


def blocks_in(model: nn.Module) -> list[nn.Module]:
    return [block for blocks in _block_lists(model) for block in blocks if block is not None]


def _depth_that_has_every_kind(blocks: nn.ModuleList) -> int:
    def kind_of(block: nn.Module) -> object:
        return tuple(map(type, block.modules())), tuple(weight.shape for weight in block.parameters())

    kinds = [None if block is None else kind_of(block) for block in blocks]
    return min(len(blocks), max([2, *(kinds.index(kind) + 1 for kind in kinds)]))


def _kept_weights(module: nn.Module, dropped: dict[int, Any]) -> list[tuple[str, Tensor]]:
    children = (child for child in module.children() if id(child) not in dropped)
    return [*module.named_parameters(recurse=False), *(each for c in children for each in _kept_weights(c, dropped))]


def _random_like(weight: Tensor, name: str, pool: Tensor) -> Tensor:
    """No bias is 0 and no gain is 1, so that a wrong part of either shows."""
    shape = getattr(weight, "ds_shape", weight.shape)
    values = pool.repeat(shape.numel() // POOL + 1)[: shape.numel()].view(shape)
    if shape.numel() < POOL:
        values = values.clone()  # a view would keep a whole pool alive
    return values.mul_(shape[-1] ** -0.5) if len(shape) > 1 else values.mul_(0.2).add_(float(name == "weight"))


def _configs(model: nn.Module) -> list[Any]:
    held = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in held if hasattr(config, "model_type")}.values())


def _cut_depth(config: Any, old: int, new: int) -> None:
    if getattr(config, "num_hidden_layers", None) == old:
        vars(config).update(
            {n: each[:new] for n, each in vars(config).items() if type(each) is list and len(each) == old}
        )
        config.num_hidden_layers = new


def _has_flash_modules(model: nn.Module) -> bool:
    """Before transformers 4.48, a module's class chose its attention, and not the configuration."""
    return any("FlashAttention" in type(module).__name__ for module in model.modules())


def dtype_for_trial(model: Any, dtype: torch.dtype | None) -> torch.dtype:
    """fp32, which shows the smallest fault, unless the model's attention refuses it."""
    return (dtype or torch.bfloat16) if _has_flash_modules(model) else torch.float32


def runnable_part(model: nn.Module) -> Any:
    """The model of transformers' that it is or holds. Only for those are the inputs known."""
    return next((module for module in model.modules() if hasattr(type(module), "main_input_name")), None)


def results_of(model: nn.Module) -> list[Tensor]:
    """Of one call and, from a language model, of each step of a short `generate`, which makes its kind of cache."""
    part = runnable_part(model)
    inputs = _inputs_for(part)
    results = [part(**inputs)[0].float().cpu()]
    if part.main_input_name == "input_ids" and part.can_generate():
        part.generation_config.disable_compile = True
        mask = torch.ones_like(inputs["input_ids"])
        mask[0, 0] = 0  # some models take another path with padding
        settings = {"max_new_tokens": 2, "min_new_tokens": 2, "num_return_sequences": 1, "num_beams": 1}
        with part.register_forward_hook(lambda module, args, output: results.append(output[0][:, -1].float().cpu())):
            part.generate(inputs["input_ids"], attention_mask=mask, do_sample=False, **settings)
    return results


def _inputs_for(model: Any) -> dict[str, Tensor]:
    config, generator = model.config, torch.Generator().manual_seed(0)
    vision = getattr(config, "vision_config", config)
    shapes: dict[str, Callable[[], tuple[int, ...]]] = {
        "pixel_values": lambda: (getattr(vision, "num_channels", 3), vision.image_size, vision.image_size),
        "input_features": lambda: (config.num_mel_bins, 2 * config.max_source_positions),
        "input_values": lambda: (4000,),
    }
    names = [model.main_input_name, *["decoder_input_ids"] * getattr(config, "is_encoder_decoder", False)]
    if hasattr(model, "get_text_features"):  # CLIP and its like
        names += ["input_ids", "pixel_values"]
    inputs = {}
    for name in names:
        if name.endswith("input_ids"):
            inputs[name] = torch.randint(4, 20, (BATCH, TOKENS), generator=generator, device="cpu").cuda()
        elif name in shapes:
            inputs[name] = torch.randn(BATCH, *shapes[name](), generator=generator, device="cpu").to(
                "cuda", model.dtype
            )
        else:
            raise Unsupported(f"a split cannot be checked for a model that takes {name}")
    return inputs
