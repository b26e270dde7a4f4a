"""The ops that move data about: random_ltd, spatial_inference and ragged_ops."""

from __future__ import annotations

import torch

from ..registry import UNTYPED, Shapes, check
from ..trial import Trial

CHANNELS = Shapes([(8,), (30,), (768,)], [(1,), (4100,), (8200,)], lambda random: (random.randint(1, 500),))


def _chosen(t: Trial, *shape: int, of: int) -> torch.Tensor:
    return torch.rand(*shape[:-1], of, generator=t.generator).argsort(-1)[..., : shape[-1]].int().contiguous()


@check(
    "random_ltd",
    "token_sort_",
    Shapes([(20, 64), (33, 64), (300, 640), (600, 2048), (2100, 4096), (1, 8), (4100, 5000)]),
    UNTYPED,
)
def token_sort(t: Trial, kept: int, tokens: int) -> None:
    indices = _chosen(t, 2, 2, kept, of=tokens)
    for given in (indices, indices // 3, (indices - tokens // 2) * 4):  # with repeats, and beyond both ends
        t.expect(t.call(given, tokens), given.sort().values, slack=0)


@check("random_ltd", "token_gather", CHANNELS)
def token_gather(t: Trial, channels: int) -> None:
    x, indices = t.random(2, 9, channels), _chosen(t, 2, 4, of=9)
    expected = x[torch.arange(2)[:, None], indices]
    t.expect(t.call(x, indices, True), expected, slack=0)
    t.expect(t.call(x.transpose(0, 1).contiguous(), indices, False), expected.transpose(0, 1), slack=0)


@check("random_ltd", "token_scatter_", CHANNELS)
def token_scatter(t: Trial, channels: int) -> None:
    x, kept, indices = t.random(2, 9, channels), t.random(2, 4, channels), _chosen(t, 2, 4, of=9)
    expected = x.index_put((torch.arange(2)[:, None], indices), kept)
    t.expect(t.call(x, kept, indices, True), expected, slack=0)
    by_token = [part.transpose(0, 1).contiguous() for part in (x, kept)]
    t.expect(t.call(*by_token, indices, False), expected.transpose(0, 1), slack=0)


@check(
    "random_ltd",
    "mask_gather_bert",
    Shapes([(3, 2, 4, 9), (2, 3, 150, 301)], [(1, 1, 1, 1), (2, 2, 0, 5), (1, 1, 4100, 4200)]),
)
def mask_gather_bert(t: Trial, layers: int, batch: int, kept: int, tokens: int) -> None:
    mask, indices = t.random(batch, 1, tokens, tokens), _chosen(t, layers, batch, kept, of=tokens)
    expected = mask[torch.arange(batch)[:, None, None], 0, indices[..., None], indices[..., None, :]].unsqueeze(2)
    t.expect(t.call(mask, indices), expected, slack=0)
    t.expect(t.call(t.gpu(mask).mT, indices), expected.mT, slack=0)


@check("random_ltd", "mask_gather_gpt")
def mask_gather_gpt(t: Trial) -> None:
    mask = t.random(2, 1, 9, 9)
    t.expect(t.call(mask, 4), mask[..., :4, :4], slack=0)


@check("spatial_inference", "nhwc_bias_add", CHANNELS)
@check("spatial_inference", "nhwc_bias_add_add", CHANNELS)
@check("spatial_inference", "nhwc_bias_add_bias_add", CHANNELS)
def bias_add(t: Trial, channels: int) -> None:
    count = t.function.count("add") + t.function.count("bias")
    for shape, order in (((2, 3, 5, channels), (0, 3, 1, 2)), ((2, 7, channels), (0, 1, 2))):
        terms = [t.random(*shape), t.random(channels), t.random(*shape), t.random(channels)][:count]
        arguments = [t.gpu(term).permute(order) if term.dim() > 1 else term for term in terms]
        t.expect(t.call(*arguments), sum(terms[1:], terms[0]).permute(order))


@check("ragged_ops", "allocate_fast_host_buffer")
def allocate_fast_host_buffer(t: Trial) -> None:
    mirror = t.random(3, 5)
    buffer = t.call(mirror)
    t.holds(buffer.device.type == "cpu", "it is on the host")
    t.expect(buffer.copy_(t.gpu(mirror)), mirror, slack=0)


@check("ragged_ops", "allocate_view_on")
def allocate_view_on(t: Trial) -> None:
    buffer = t.random(40)
    t.expect(t.call(t.random(3, 5), buffer, 8 * t.dtype.itemsize), buffer[8:23].view(3, 5), slack=0)


@check("ragged_ops", "allocate_view_like", in_every_release=False)
def allocate_view_like(t: Trial) -> None:
    buffer = t.random(40)
    t.expect(t.call((3, 5), (5, 1), t.random(1), buffer, 8 * t.dtype.itemsize), buffer[8:23].view(3, 5), slack=0)


@check("random_ltd", "token_gather", Shapes([(9,), (-1,)]), ("fp16",))
def index_out_of_range(t: Trial, index: int) -> None:
    x, indices = t.random(1, 9, 8), torch.tensor([[0, index]], dtype=torch.int32)
    calls = {"token_gather": (x, indices, True), "token_scatter_": (x, t.random(1, 2, 8), indices, True)}
    for function, arguments in {**calls, "mask_gather_bert": (t.random(1, 1, 9, 9), indices[None])}.items():
        with t.raises("from 0 to 8"):
            t.call(*arguments, function=function)


@check("random_ltd", "token_gather", dtypes=("fp16",))
def index_that_changes_after_a_call(t: Trial) -> None:
    x, by_layer = t.random(1, 9, 8), t.gpu(_chosen(t, 2, 1, 4, of=9))
    t.call(x, by_layer[0], True)
    with t.raises("from 0 to 2"):
        t.call(t.random(1, 3, 8), by_layer[0], True)
    by_layer[1, 0, 0] = 9
    t.expect(t.call(x, by_layer[0], True), x[:, by_layer[0, 0].cpu().long()], slack=0)
    with t.raises("from 0 to 8"):
        t.call(x, by_layer[1], True)
