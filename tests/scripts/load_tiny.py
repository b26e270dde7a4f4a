"""load_tiny.py FOLDER: loads the op in FOLDER (see tiny_op.py) through one of DeepSpeed's builders, and runs it."""

import json
import os
import sys

from deepspeed.ops.op_builder.spatial_inference import SpatialInferenceBuilder


class TinyBuilder(SpatialInferenceBuilder):
    def sources(self):
        return [f"{sys.argv[1]}/tiny.cu"]

    def absolute_name(self):
        return "deepspeed.ops.tiny_op"

    def include_paths(self):
        return []

    def nvcc_args(self):
        return super().nvcc_args() + os.environ.get("TINY_FLAGS", "").split()


exec(os.environ.get("TINY_BEFORE", ""))
try:
    module = TinyBuilder("tiny").load()
    print(json.dumps({"file": module.__file__, "answer": module.answer()}))
except RuntimeError as error:
    print(json.dumps({"error": str(error)}))
