"""check_syntax.py TREE...: parses each distinct host file of these trees that gets fewer of torch's headers."""

import json
import multiprocessing
import re
import subprocess
import sys
import tempfile
from multiprocessing.pool import ThreadPool
from pathlib import Path

from trees import ops_of

from ds_rocm_compat.build import commands
from ds_rocm_compat.build.plan import make_plan
from ds_rocm_compat.build.stage import stage
from ds_rocm_compat.ops import facts_of
from ds_rocm_compat.system.stack import probe
from ds_rocm_compat.system.toolchain import Toolchain


def lean_ops(tree):
    return [op for op in ops_of(tree) if facts_of(op.name).lean]


def errors_of(folder, command):
    output = subprocess.run([*command.arguments, "-fsyntax-only"], cwd=folder, capture_output=True, text=True).stderr
    return [f"{folder.name}: {line[:300]}" for line in re.findall(".*error.*", output)[:3]]


with multiprocessing.Pool(2, maxtasksperchild=1) as pool:
    ops = [op for found in pool.map(lean_ops, sys.argv[1:], chunksize=1) for op in found]
with tempfile.TemporaryDirectory() as scratch:
    jobs = {}
    for op in ops:
        plan, toolchain = make_plan(probe(), op), Toolchain.find(probe().torch_hip, op.on_gpu)
        folder, texts = Path(scratch, f"{op.name}-{op.deepspeed}"), plan.draft.files
        for command in commands.compile_commands(plan, toolchain, ("gfx942",)):
            source = command.arguments[-3]
            if source.endswith(".cpp") and texts[source] not in jobs:
                jobs[texts[source]] = folder, command
                if not folder.exists():
                    folder.mkdir()
                    commands.link_outside_folders(plan, toolchain, folder)
                    stage(plan, folder)
    errors = [error for found in ThreadPool(2).starmap(errors_of, jobs.values(), chunksize=1) for error in found]
print(json.dumps({"checked": len(jobs), "errors": errors}))
