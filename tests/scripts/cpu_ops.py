"""Runs DeepSpeed's CPU ops, and reports each one's error against plain PyTorch."""

import json
import tempfile

import torch
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.lion import DeepSpeedCPULion
from deepspeed.ops.op_builder.all_ops import ALL_OPS

torch.manual_seed(0)
start, gradient = torch.randn(2, 1003)


def stepped(optimizer, **settings):
    parameter = torch.nn.Parameter(start.clone())
    parameter.grad = gradient.clone()
    optimizer([parameter], lr=0.1, weight_decay=0, **settings).step()
    return parameter.detach()


def through_a_file():
    handle = ALL_OPS["async_io"].load().aio_handle(4096, 4, False, True, 1)
    written, read = (handle.new_cpu_locked_tensor(4096, start) for _ in range(2))
    written.copy_(torch.randn(4096))
    with tempfile.TemporaryDirectory(dir=".") as folder:
        offset = [0] if "file_offset" in handle.sync_pwrite.__doc__ else []
        handle.sync_pwrite(written, f"{folder}/data", *offset)
        handle.sync_pread(read, f"{folder}/data", *offset)
    return read - written


differences = {
    "cpu_adam": stepped(DeepSpeedCPUAdam) - stepped(torch.optim.AdamW),
    "cpu_adagrad": stepped(DeepSpeedCPUAdagrad) - stepped(torch.optim.Adagrad),
    "cpu_lion": stepped(DeepSpeedCPULion) - (start - 0.1 * gradient.sign()),
    "async_io": through_a_file(),
}
for name in {"utils", "pin_memory", "reflow_cpu_adam", "reflow_cpu_lion"} & set(ALL_OPS):
    ALL_OPS[name].load()
print(json.dumps({name: float(difference.abs().max()) for name, difference in differences.items()}))
