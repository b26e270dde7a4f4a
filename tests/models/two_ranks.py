"""two_ranks.py FOLDER RANK [engine]: tensor parallelism over two of the rig's GPUs. Sums go by gloo, on loopback."""

import copy
import datetime
import json
import os
import sys
import types
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from engines import AVAILABLE, built, plain_model, worst_error
from one_rank import finished
from tiny_models import engine_of, error, logits, model, route_of, tokens

from ds_rocm_compat.models import proof

MODELS = {
    "gpt2": ("gpt2", {}),
    "llama": ("llama", {"num_key_value_heads": 4}),
    "grouped keys": ("llama", {}),
    "opt": ("opt", {"ffn_dim": 256}),
    "gptj": ("gptj", {"rotary_dim": 8}),
    "gpt_neo": ("gpt_neo", {"attention_types": [[["global", "local"], 1]]}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 256}),
    "bloom": ("bloom", {}),
}


class ThroughTheHost(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, datetime.timedelta(seconds=200))

    def getBackendName(self):
        return "host"

    def carry(self, name, tensors, *options):
        on_host = [tensor.cpu().contiguous() for tensor in tensors]
        getattr(self.gloo, name)(on_host, *options).wait()
        return finished([tensor.copy_(result) for tensor, result in zip(tensors, on_host)])

    def allreduce(self, tensors, options=None):
        return self.carry("allreduce", tensors)

    def broadcast(self, tensors, options):
        return self.carry("broadcast", tensors, options)

    def _allgather_base(self, output, given, options=None):
        parts = list(output.cpu().view(2, *given.shape))
        self.gloo.allgather([parts], [given.cpu().contiguous()]).wait()
        return finished([output.copy_(torch.stack(parts).view_as(output))])

    def barrier(self, *others, **options):
        return self.carry("allreduce", [torch.zeros(1)])


def compare(family, settings, folder=None, mpu=None, **options):
    torch.manual_seed(0)
    plain = given = model(family, **settings)
    ids, mask = tokens(2, 9), torch.ones(2, 9, dtype=torch.long)
    mask[1, 2:4] = 0
    if folder:
        torch.save(plain.state_dict(), file := folder / f"weights-{rank}.bin")
        options["checkpoint"] = {"type": "ds_model", "checkpoints": [str(file)], "version": 1.0}
        with torch.device("meta"):
            given = type(plain)(plain.config).eval()
    fast = engine_of(given, tensor_parallel={"mpu": mpu} if mpu else {"tp_size": 2}, **options).module
    share = sum(weight.numel() for weight in fast.parameters()) / sum(weight.numel() for weight in plain.parameters())
    results = [logits(made, ids, mask=mask)[mask.bool()] for made in (fast, plain)]
    return {"route": route_of(fast), "error": error(*results), "share": share}


folder, rank = Path(sys.argv[1]), int(sys.argv[2])
os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
dist.Backend.register_backend("host", ThroughTheHost, devices=["cpu", "cuda"])
dist.init_process_group("host", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
deepspeed.init_distributed("host")
torch.cuda.set_device(rank)
with torch.no_grad():
    if "engine" in sys.argv:
        errors = {}
        for name in sorted({"llama", "opt", "mixtral", "qwen2_moe", "falcon"} & set(AVAILABLE)):
            torch.manual_seed(0)
            plain = plain_model(name, **({"moe_intermediate_size": 64} if name == "qwen2_moe" else {}))
            if not rank:
                copy.deepcopy(plain).half().save_pretrained(folder / name)
            dist.barrier()
            errors[name] = worst_error(built(folder / name, gpus=2), plain)
        sys.exit(print(json.dumps(errors)))
    report = {name: compare(*row) for name, row in MODELS.items()}
    report["checkpoint"] = compare(*MODELS["llama"], folder)
    even = {"intermediate_size": 128}  # without kernels, DeepSpeed 0.14 splits in multiples of 64
    report["checkpoint, no kernels"] = compare("llama", even, folder, replace_with_kernel_inject=False)
    group = dist.group.WORLD
    report["mpu"] = compare(*MODELS["opt"], mpu=types.SimpleNamespace(get_model_parallel_group=lambda: group))
    if rank:
        proof.ALLOWED_IN_FP32 = -1
    report["fails on one rank"] = compare(*MODELS["gpt2"])
print(json.dumps(report))
