"""cpu_ops.py OP: runs one of DeepSpeed's CPU ops, and reports each case's error against plain PyTorch."""

import json
import sys
import tempfile

import torch
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.lion import DeepSpeedCPULion
from deepspeed.ops.op_builder.all_ops import ALL_OPS


class Lion:
    def __init__(self, parameters, lr, weight_decay):
        self.parameter, self.lr, self.decay, self.momentum = parameters[0], lr, weight_decay, 0

    def step(self):
        gradient = self.parameter.grad
        self.parameter.data -= self.lr * (self.decay * self.parameter + (0.9 * self.momentum + 0.1 * gradient).sign())
        self.momentum = 0.999 * self.momentum + 0.001 * gradient


OPTIMIZERS = {
    "cpu_adam": (DeepSpeedCPUAdam, torch.optim.AdamW),
    "cpu_adagrad": (DeepSpeedCPUAdagrad, torch.optim.Adagrad),
    "cpu_lion": (DeepSpeedCPULion, Lion),
}


def stepped(optimizer_class, weight_decay=0, transposed=False):
    torch.manual_seed(0)
    start = torch.randn(17, 59)  # whole vectors, and a rest
    parameter = torch.nn.Parameter(start.T if transposed else start)
    optimizer = optimizer_class([parameter], lr=0.1, weight_decay=weight_decay)
    for _ in range(3):
        parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    return parameter.detach()


def through_a_file(transposed=False, shifted=False, length=None):
    handle = ALL_OPS["async_io"].load().aio_handle(4096, 4, False, True, 1)
    written, read = (handle.new_cpu_locked_tensor(4096, torch.ones(1)) for _ in range(2))
    written.copy_(torch.randn(4096))
    if transposed:
        written, read = written.view(64, 64), torch.zeros(64, 64).T
    if shifted:
        written, read = written[16:2064], read[16:2064]
    if length:
        written, read = written[:length], read[:length]
    with tempfile.TemporaryDirectory(dir=".") as folder:
        offset = [0] if "file_offset" in handle.sync_pwrite.__doc__ else []
        handle.sync_pwrite(written, f"{folder}/data", *offset)
        handle.sync_pread(read, f"{folder}/data", *offset)
    return read - written


op = sys.argv[1]
if op == "async_io":
    differences = {"plain": through_a_file(), "transposed": through_a_file(transposed=True)}
    differences["shifted"] = through_a_file(shifted=True)
    differences["odd-length"] = through_a_file(length=1001)
else:
    theirs, reference = OPTIMIZERS[op]
    cases = {"plain": {}, "decayed": {"weight_decay": 0.1}, "transposed": {"transposed": True}}
    differences = {name: stepped(theirs, **case) - stepped(reference, **case) for name, case in cases.items()}
print(json.dumps({name: float(error.abs().nan_to_num(1).max()) for name, error in differences.items()}))
