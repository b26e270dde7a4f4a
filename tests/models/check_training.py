"""Training under ZeRO, and generating between its steps."""

import copy
import functools

import cpuinfo
import deepspeed
import one_rank
import pytest
import torch
from tiny_models import assert_close, fused_steps, generate, model, tokens

cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)  # each CPU optimizer asks, and it takes a second
pytestmark = pytest.mark.usefixtures("pinned_memory_and_streams")
ADAM = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}


@torch.enable_grad()  # older releases look up each weight's node in the graph
def engine_for(plain, stage, offload=None, **settings):
    one_rank.start()
    zero = {"stage": stage, "reduce_bucket_size": 50000, "stage3_param_persistence_threshold": 0}
    if offload:
        zero["offload_optimizer"] = offload
    if offload and stage == 3:
        zero["offload_param"] = {**offload, "buffer_size": 300000}
    config = {"train_batch_size": 2, "optimizer": {"type": "AdamW", "params": ADAM}, "zero_optimization": zero}
    trained = copy.deepcopy(plain)
    config |= {"gradient_clipping": 0, **settings}
    return deepspeed.initialize(model=trained, model_parameters=trained.parameters(), config=config)[0]


@torch.enable_grad()
def train_both(engine, plain, optimizer, steps):
    engine.train(), plain.train()
    for ids in tokens(steps, 2, 8):
        engine.backward(engine(ids.cuda(), labels=ids.cuda())[0])
        engine.step()
        plain(ids, labels=ids)[0].backward()
        optimizer.step(), optimizer.zero_grad()
    engine.eval(), plain.eval()


@pytest.mark.parametrize("offload", [None, {"device": "cpu"}], ids=["fused-adam", "offloaded"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_steps_as_torch_does(stage, offload):
    plain, ids = model("llama"), tokens(2, 8)
    untrained, engine, before = plain(ids)[0], engine_for(plain, stage, offload), torch.rig_gpu.launch_count()
    train_both(engine, plain, torch.optim.AdamW(plain.parameters(), **ADAM), 3)
    assert (torch.rig_gpu.launch_count() == before) == bool(offload)
    assert (plain(ids)[0] - untrained).abs().max() > 0.5
    assert_close(engine(ids.cuda())[0], plain(ids)[0])


@pytest.mark.parametrize(
    ("family", "stage", "pinned", "is_fused"),
    [
        ("llama", 0, True, True),
        ("llama", 2, True, True),
        ("llama", 3, True, True),
        ("llama", 3, False, False),
        ("opt", 3, True, False),
    ],
)
def test_the_hybrid_engine_generates_as_the_plain_model_while_the_weights_change(family, stage, pinned, is_fused):
    plain = model(family, **({"dropout": 0.0} if family == "opt" else {}))
    engine = engine_for(plain, stage, hybrid_engine={"enabled": True, "max_out_tokens": 4, "pin_parameters": pinned})
    optimizer = torch.optim.AdamW(plain.parameters(), **ADAM)
    for steps in (0, 2):
        train_both(engine, plain, optimizer, steps)
        with fused_steps(at_least=10) if is_fused else fused_steps(exactly=0):
            for ids, beams in ((tokens(1, 5), 1), (tokens(1, 1), 1), (tokens(2, 5), 3)):
                settings = {"num_beams": beams, "synced_gpus": False}
                assert generate(engine.module, ids, **settings).equal(generate(plain, ids, **settings))


@torch.enable_grad()
def test_fused_adam_resumes_in_channels_last():
    start, target, results = torch.randn(2, 3, 4, 4), torch.randn(2, 3, 4, 4).cuda(), []
    for kind in (deepspeed.ops.adam.FusedAdam, torch.optim.AdamW):
        weight, state = start.cuda(), None
        for layout in (torch.contiguous_format, torch.channels_last):
            weight = torch.nn.Parameter(weight.detach().contiguous(memory_format=layout))
            optimizer = kind([weight], **ADAM)
            optimizer.load_state_dict(state or optimizer.state_dict())
            for _ in range(3):
                (weight - target).square().sum().backward()
                optimizer.step(), optimizer.zero_grad()
            state = optimizer.state_dict()
        results.append(weight.detach() - start.cuda())
    assert_close(*results)
