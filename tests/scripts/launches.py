"""launches.py OP...: how many kernels each function's quick cases launch, and which functions they call."""

import json
import sys
from collections import Counter

import torch
from deepspeed.ops.op_builder.all_ops import ALL_OPS

from ds_rocm_compat.verify.registry import cases_of
from ds_rocm_compat.verify.worker import run_case

report = {}
for op in sys.argv[1:]:
    module, counts = ALL_OPS[op].load(), Counter()
    for case in cases_of(op, full=False, seed=0):
        before = torch.rig_gpu.launch_count()
        if run_case(module, case, 0)["status"] == "ok":
            counts[case.function] += torch.rig_gpu.launch_count() - before
    exported = [
        name for name, item in vars(module).items() if type(item).__name__.startswith("builtin") and name[:2] != "__"
    ]
    report[op] = {name: counts.get(name) for name in exported}
print(json.dumps(report))
