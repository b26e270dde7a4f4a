"""measure.py HOW OP: times one way of getting an op's module, in this new process."""

import json
import os
import resource
import sys
import time

import torch
from deepspeed.ops.op_builder.all_ops import ALL_OPS

how, name = sys.argv[1:]


def builder():
    return ALL_OPS[name].load(verbose=False)


def third_token():
    """XTTS's call, on the model of the example."""
    import deepspeed

    engine = deepspeed.init_inference(gpt.half(), dtype=torch.float32, replace_with_kernel_inject=True)
    engine.module.generate(torch.arange(8).cuda()[None], max_new_tokens=3, min_new_tokens=3)
    assert torch.rig_gpu.launch_count() >= 2 * 6 * 5
    return deepspeed


def cpu_seconds():
    return sum(os.times()[:4])


torch.cuda.init()
if how == "third_token":
    import transformers

    gpt = transformers.AutoModelForCausalLM.from_pretrained(name).cuda().eval()
start, cpu_start = time.perf_counter(), cpu_seconds()
module = globals()[how]()
seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
print(json.dumps({"seconds": seconds, "cpu": cpu_seconds() - cpu_start, "peak": peak, "file": module.__file__}))
