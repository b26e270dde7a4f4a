"""The ops of a DeepSpeed source tree. A process can read only one tree."""

import importlib
import sys
import types
from pathlib import Path

from ds_rocm_compat.builders.describe import describe
from ds_rocm_compat.ops import OPS, facts_of


def ops_of(tree):
    # The packages' own __init__ would import the installed DeepSpeed.
    for name in ("op_builder", "op_builder.cpu"):
        sys.modules[name] = package = types.ModuleType(name)
        package.__path__, package.__deepspeed__ = [str(Path(tree, *name.split(".")))], True
    # Newer releases keep the CPU ops' builders in cpu/ alone.
    in_cpu = [
        path.stem
        for path in Path(tree, "op_builder/cpu").glob("*.py")
        if path.stem in OPS and not OPS[path.stem].on_gpu
    ]
    modules = dict.fromkeys(in_cpu, "op_builder.cpu") | {
        path.stem: "op_builder" for path in Path(tree, "op_builder").glob("[a-z]*.py")
    }
    for stem, package in sorted(modules.items()):
        if stem not in ("all_ops", "builder", "gds", "custom_collective", "dc"):
            module = importlib.import_module(f"{package}.{stem}")
            for builder in [
                cls() for cls in vars(module).values() if hasattr(cls, "NAME") and cls.__module__ == module.__name__
            ]:
                builder.cpu_arch = builder.simd_width = lambda: ""  # each takes a second
                if not facts_of(builder.name).unsupported:
                    yield describe(builder)
