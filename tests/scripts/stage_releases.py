"""stage_releases.py TREE...: plans and stages every op of each DeepSpeed tree, and reports the outcomes."""

import json
import multiprocessing
import sys
import tempfile
from pathlib import Path

import torch.utils.hipify.hipify_python  # noqa: F401  (once, before the forks)
from trees import ops_of

from ds_rocm_compat.build.plan import make_plan
from ds_rocm_compat.build.stage import stage
from ds_rocm_compat.ops import RAGGED
from ds_rocm_compat.system.stack import probe


def survey(tree):
    outcomes = {}
    for op in ops_of(tree):
        plan = make_plan(probe(), op)
        outcomes[op.name] = {name: outcome.applies for name, outcome in plan.outcomes.items()}
        if op.name == RAGGED:
            with tempfile.TemporaryDirectory() as folder:
                stage(plan, Path(folder))
                kernels = [Path(folder, source).read_text() for source in plan.draft.sources if source.endswith(".cu")]
                assert kernels and all("hipLaunchKernelGGL" in text and "<<<" not in text for text in kernels)
    return Path(tree).name.partition("-")[2], outcomes


with multiprocessing.Pool(2, maxtasksperchild=1) as pool:
    print(json.dumps(dict(pool.map(survey, sys.argv[1:], chunksize=1))))
