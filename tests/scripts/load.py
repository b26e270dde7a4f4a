"""load.py OP...: loads ops through DeepSpeed's own builders, and describes what came back."""

import json
import sys

import deepspeed  # noqa: F401
from deepspeed.ops.op_builder.all_ops import ALL_OPS


def load(name):
    try:
        module = ALL_OPS[name].load(verbose=False)
    except (RuntimeError, ImportError) as error:
        return {"error": str(error)}
    return {"file": module.__file__, "exports": [name for name in dir(module) if not name.startswith("__")]}


print(json.dumps({name: load(name) for name in sys.argv[1:]}))
