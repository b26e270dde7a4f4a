"""witnessed_cases.py OP LIBRARY...: runs each op's quick cases in this process, which is on AMD's runtime."""

import collections
import ctypes
import json
import os
import sys
from pathlib import Path

import torch

from ds_rocm_compat.build.pipeline import import_library
from ds_rocm_compat.verify.registry import cases_of
from ds_rocm_compat.verify.worker import run_case

statuses = collections.Counter()
for op, library in zip(sys.argv[1::2], sys.argv[2::2]):
    module = import_library(op, Path(library))
    statuses.update(run_case(module, case, 0)["status"] for case in cases_of(op, False, 0))
dispatches = ctypes.CDLL(os.environ["HSA_MODEL_LIB"]).witness_dispatches()
print(
    json.dumps({"statuses": statuses, "dispatches": dispatches, "launches": torch.rig_gpu.launch_count()}), flush=True
)
os._exit(0)  # ROCr would wait for a GPU as it shuts down
