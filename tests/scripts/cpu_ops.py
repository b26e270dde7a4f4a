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
AIO_SETTINGS = 4096, 4, False, True
VIEWS = {
    "plain": lambda tensor: tensor,
    "transposed": lambda tensor: tensor.view(64, 64).T,
    "gaps": lambda tensor: tensor[::2],
    "shifted": lambda tensor: tensor[16:2064],
    "odd-length": lambda tensor: tensor[:1001],
}


def stepped(optimizer_class, weight_decay=0, transposed=False, gives_gradient=False):
    torch.manual_seed(0)
    start = torch.randn(17, 59)  # whole vectors, and a rest
    parameter = torch.nn.Parameter(start.T if transposed else start)
    optimizer = optimizer_class([parameter], lr=0.1, weight_decay=weight_decay)
    for _ in range(3):
        parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    return parameter.grad if gives_gradient else parameter.detach()


def through_a_file(pair, view):
    module = ALL_OPS["async_io"].load()
    handle = module.aio_handle(*AIO_SETTINGS, 1)
    written, read = (handle.new_cpu_locked_tensor(4096, torch.ones(1)) for _ in range(2))
    written.copy_(torch.randn(4096))
    expected = read.zero_().clone()
    view(expected).copy_(view(written))
    offset = [0] if "file_offset" in handle.sync_pwrite.__doc__ else []
    write_to, read_from, rest = {
        "threads": (handle.sync_pwrite, handle.sync_pread, offset),
        "handle": (handle.write, handle.read, [False, *offset]),
        "module": (module.aio_write, module.aio_read, [*AIO_SETTINGS, False]),
    }[pair]
    with tempfile.TemporaryDirectory(dir=".") as folder:
        write_to(view(written), f"{folder}/data", *rest)
        read_from(view(read), f"{folder}/data", *rest)
    return read - expected


op = sys.argv[1]
if op == "async_io":
    pairs = ("threads", "handle", "module")
    differences = {f"{pair} {name}": through_a_file(pair, view) for pair in pairs for name, view in VIEWS.items()}
else:
    theirs, reference = OPTIMIZERS[op]
    cases = {"plain": {}, "decayed": {"weight_decay": 0.1}, "transposed": {"transposed": True}}
    cases["gradient"] = {"gives_gradient": True}
    differences = {name: stepped(theirs, **case) - stepped(reference, **case) for name, case in cases.items()}
print(json.dumps({name: float(error.abs().nan_to_num(1).max()) for name, error in differences.items()}))
