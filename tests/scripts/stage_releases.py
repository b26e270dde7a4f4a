"""stage_releases.py TREE...: plans and stages every op of each DeepSpeed tree, and reports the outcomes."""

import importlib
import json
import multiprocessing
import sys
import tempfile
import types
from pathlib import Path

import torch.utils.hipify.hipify_python  # noqa: F401  (once, before the forks)

from ds_rocm_compat.adapter.describe import CPU_OPS, describe
from ds_rocm_compat.adapter.support import UNSUPPORTED
from ds_rocm_compat.ops import MAIN_OPS
from ds_rocm_compat.recipe.plan import make_plan
from ds_rocm_compat.recipe.stage import stage
from ds_rocm_compat.stack import probe


def builders_of(tree):
    # The packages' own __init__ would import the installed DeepSpeed.
    for name in ("op_builder", "op_builder.cpu"):
        sys.modules[name] = package = types.ModuleType(name)
        package.__path__, package.__deepspeed__ = [str(Path(tree, *name.split(".")))], True
    # Newer releases keep the CPU ops' builders in cpu/ alone.
    modules = {
        path.stem: "op_builder.cpu"
        for path in Path(tree, "op_builder/cpu").glob("*.py")
        if CPU_OPS.fullmatch(path.stem)
    }
    modules.update({path.stem: "op_builder" for path in Path(tree, "op_builder").glob("[a-z]*.py")})
    for stem, package in sorted(modules.items()):
        if stem not in ("all_ops", "builder", "gds", "custom_collective", "dc"):
            module = importlib.import_module(f"{package}.{stem}")
            yield from (
                cls() for cls in vars(module).values() if hasattr(cls, "NAME") and cls.__module__ == module.__name__
            )


def survey(tree):
    outcomes = {}
    for builder in builders_of(tree):
        if builder.name in UNSUPPORTED:
            continue
        builder.cpu_arch = builder.simd_width = lambda: ""  # each takes a second
        plan = make_plan(probe(), describe(builder))
        outcomes[builder.name] = {name: outcome.applies for name, outcome in plan.outcomes.items()}
        if builder.name in MAIN_OPS:
            with tempfile.TemporaryDirectory() as folder:
                stage(plan, Path(folder))
                kernels = [Path(folder, source).read_text() for source in plan.draft.sources if source.endswith(".cu")]
                assert kernels and all("hipLaunchKernelGGL" in text and "<<<" not in text for text in kernels)
    return Path(tree).name.partition("-")[2], outcomes


with multiprocessing.Pool(2, maxtasksperchild=1) as pool:
    print(json.dumps(dict(pool.map(survey, sys.argv[1:], chunksize=1))))
