"""A process group of one rank, on any device and with no socket. The rig's torch has no RCCL."""

import os

import deepspeed
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future


def finished(tensors=None):
    future = torch.futures.Future()
    future.set_result(tensors)
    return _create_work_from_future(future)


def pass_on(group, target, source, *others, **options):
    while isinstance(target, list):
        target = target[0]
    while isinstance(source, list):
        source = source[0]
    target.data.copy_(source.data.reshape(target.shape).clone())
    return finished([target])


class Alone(dist.ProcessGroup):
    allgather = _allgather_base = reduce_scatter = _reduce_scatter_base = alltoall_base = pass_on

    def getBackendName(self):
        return "alone"

    def allreduce(self, tensors=None, *others, **options):
        return finished(tensors if isinstance(tensors, list) else None)

    allreduce_coalesced = broadcast = reduce = barrier = allreduce


def start():
    if not dist.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
        dist.Backend.register_backend(
            "alone", lambda store, rank, size, timeout: Alone(rank, size), devices=["cpu", "cuda"]
        )
        dist.init_process_group("alone", store=dist.HashStore(), rank=0, world_size=1)
        deepspeed.init_distributed("alone")
