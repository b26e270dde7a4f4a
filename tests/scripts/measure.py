"""measure.py HOW OP [ARGUMENT...]: times one way of getting an op's module, in this new process."""

import importlib.util
import json
import os
import resource
import sys
import time
from pathlib import Path

import torch
from deepspeed.ops.op_builder.all_ops import ALL_OPS

how, name, *arguments = sys.argv[1:]


def builder():
    return ALL_OPS[name].load(verbose=False)


def direct():
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, arguments[0]))


def cpp_extension():
    """Our fixes less those named, built by torch. g++ cannot read HIP's bf16 header, so CXX must be clang."""
    from torch.utils.cpp_extension import load
    from without import staged

    made, includes = staged(name, Path.cwd(), arguments)
    os.environ["CPATH"] = os.pathsep.join([*includes, "."])  # hidden from hipify
    both = [*made.draft.compile_flags, *made.op.host_flags, "-fclang-abi-compat=17"]
    sources = [Path("compat" * source.startswith("ds_rocm_compat/"), source) for source in made.draft.sources]
    for index, source in enumerate(sources):  # under plain names, which hipify cannot misplace
        Path(f"unit{index}{source.suffix}").write_text(f'#include "{source.absolute()}"\n')
    return load(
        name,
        [f"unit{index}{source.suffix}" for index, source in enumerate(sources)],
        extra_cflags=[*both, "-D__HIP_PLATFORM_AMD__=1"],
        extra_cuda_cflags=list(made.op.device_flags),
        extra_ldflags=made.draft.link_flags,
    )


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
