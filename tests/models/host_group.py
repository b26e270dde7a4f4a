"""A process group on some of the rig's GPUs. Sums go by gloo, on loopback."""

import datetime
import os

import deepspeed
import torch
import torch.distributed as dist
from one_rank import finished


class ThroughTheHost(dist.ProcessGroup):
    sums = 0  # of all groups, in this process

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
        ThroughTheHost.sums += 1
        return self.carry("allreduce", tensors)

    def broadcast(self, tensors, options):
        return self.carry("broadcast", tensors, options)

    def _allgather_base(self, output, given, options=None):
        parts = list(output.cpu().view(self.size(), *given.shape))
        self.gloo.allgather([parts], [given.cpu().contiguous()]).wait()
        return finished([output.copy_(torch.stack(parts).view_as(output))])

    def barrier(self, *others, **options):
        return self.carry("allreduce", [torch.zeros(1)])


def join(folder, rank, size=2):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    dist.Backend.register_backend("host", ThroughTheHost, devices=["cpu", "cuda"])
    dist.init_process_group("host", store=dist.FileStore(str(folder / "store"), size), rank=rank, world_size=size)
    deepspeed.init_distributed("host")
    torch.cuda.set_device(rank)
