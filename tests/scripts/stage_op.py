"""stage_op.py OP FOLDER [FIX...]: stages an op without these fixes, and prints the flags that its kernels get."""

import json
import sys
from pathlib import Path

from deepspeed.ops.op_builder.all_ops import ALL_OPS

from ds_rocm_compat.adapter.describe import describe
from ds_rocm_compat.recipe import plan
from ds_rocm_compat.recipe.data import CSRC
from ds_rocm_compat.recipe.stage import stage
from ds_rocm_compat.stack import probe

name, folder, *removed = sys.argv[1:]
plan.FIXES = tuple(fix for fix in plan.FIXES if fix.id not in removed)
made = plan.make_plan(probe(), describe(ALL_OPS[name]))
stage(made, Path(folder))
includes = [f"-I{folder}/{path}" for path in made.op.include_dirs]
print(json.dumps(["-std=c++17", "-D__HIP_PLATFORM_AMD__=1", f"-I{CSRC}", *includes, *made.draft.compile_flags]))
