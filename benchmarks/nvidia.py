"""Puts our ops, and stock DeepSpeed's, on an NVIDIA GPU: the stand-in for the hardware that we lack.

    python benchmarks/nvidia.py build [OP...]            needs nvcc, but no GPU
    python benchmarks/nvidia.py verify [OP...] [--full]  runs their cases here, where compute-sanitizer can watch
    python benchmarks/nvidia.py check NAME...            runs tests/models/check_NAME.py here

The libraries are kept in benchmarks/libraries/, named by their sources.
"""

import argparse
import functools
import hashlib
import importlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "src"))

import torch  # noqa: E402
from torch.utils import cpp_extension  # noqa: E402

from ds_rocm_compat import hook  # noqa: E402
from ds_rocm_compat.builders.describe import describe  # noqa: E402
from ds_rocm_compat.builders.installed import builders  # noqa: E402
from ds_rocm_compat.builders.loading import OwnBuilder  # noqa: E402
from ds_rocm_compat.fixes.catalog import FIXES  # noqa: E402
from ds_rocm_compat.fixes.edits import Draft  # noqa: E402
from ds_rocm_compat.fixes.fix import GPU_OPS  # noqa: E402
from ds_rocm_compat.ops import OPS, RAGGED  # noqa: E402
from ds_rocm_compat.sources import CSRC, OURS, read_with_headers  # noqa: E402
from ds_rocm_compat.verify.registry import cases_of  # noqa: E402
from ds_rocm_compat.verify.worker import run_case  # noqa: E402

LIBRARIES = Path(__file__).parent / "libraries"
CHECKS = Path(__file__).resolve().parent.parent / "tests/models"
GPU_OP_NAMES = [name for name, facts in OPS.items() if facts.cases and name != "stochastic_transformer"]
OWN = [name for name, facts in OPS.items() if facts.own_sources]
WITH_STOCK = [name for name in GPU_OP_NAMES if not OPS[name].links_dskernels and name not in (*OWN, "ragged_ops")]
FOR_HIP_ALONE = ("hipblas-link", "hiprand-link", "gemm-algorithm")
# The few names of HIP that our entry points use.
HIP_HEADERS = {
    "hip/hip_fp16.h": """#include <cuda_bf16.h>
        #include <cuda_fp16.h>
        using hipStream_t = cudaStream_t;
        using __hip_bfloat16 = __nv_bfloat16;""",
    "c10/hip/HIPStream.h": """#include <c10/cuda/CUDAStream.h>
        namespace c10::hip { inline auto getCurrentHIPStream() { return cuda::getCurrentCUDAStream(); } }""",
}
TYPES = "HALF_OPERATORS HALF_CONVERSIONS HALF2_OPERATORS BFLOAT16_OPERATORS BFLOAT162_OPERATORS BFLOAT16_CONVERSIONS"
CUDA_FLAGS = ["-O3", "-DBF16_AVAILABLE", *(f"-U__CUDA_NO_{name}__" for name in TYPES.split())]
AS_CLANGS_O1 = ["-O1", "-finline-functions", "-finline-small-functions"]  # which builds our bindings on ROCm

# AMD has no cuDNN, whose attention also plans anew for each length.
torch.backends.cuda.enable_cudnn_sdp(False)


def _draft(name, stock):
    builder = OwnBuilder(name) if name in OWN else type(builders()[name])()
    if name not in OWN:
        builder.nvcc_args = builder.extra_ldflags = list  # they ask for a GPU
    op = describe(builder)
    draft = Draft(None, dict(op.files), list(op.sources))
    for fix in FIXES:
        if not stock and fix.concerns(op) and fix.ops != GPU_OPS and fix.id not in FOR_HIP_ALONE:
            for edit in fix.edits:
                list(edit.apply(draft))
    return op, draft


def build(name, stock=False):
    op, draft = _draft(name, stock)
    mentioned = "\n".join([*draft.files.values(), *draft.sources])
    ours = [path.relative_to(CSRC).as_posix() for path in CSRC.rglob("*.*")]
    ours = read_with_headers([path for path in ours if OURS + path in mentioned], (), CSRC.joinpath)
    inputs = sorted(draft.files.items()), sorted(ours.items()), draft.sources, torch.__version__
    title = f"{'stock' if stock else 'ours'}_{name}"
    path = LIBRARIES / f"{title}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}.so"
    if not path.exists():
        with tempfile.TemporaryDirectory() as folder:
            LIBRARIES.mkdir(exist_ok=True)
            built = _compile(title, op, draft, stock, Path(folder))
            subprocess.run(["strip", "--strip-unneeded", built], check=True)
            for old in LIBRARIES.glob(f"{title}-*.so"):
                old.unlink()
            shutil.copy(built, path)
    return title, path


def _compile(title, op, draft, stock, folder):
    for name, text in {
        **draft.files,
        **{name: f"#pragma once\n{text}\n" for name, text in HIP_HEADERS.items()},
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / OURS).symlink_to(CSRC)
    units = []
    for index, source in enumerate(draft.sources):  # torch goes by the ending
        units.append(folder / f"unit{index}{Path(source).suffix.replace('.hip', '.cu')}")
        units[-1].write_text(f'#include "{source}"\n')
    # DeepSpeed's kernels get it from their builders. It would spoil the engine's rotary angles.
    fast_math = op.name != RAGGED and any(source.endswith(".cu") for source in draft.sources)
    # With types of its own, stock's module can stand beside ours in one process.
    host = ["-O3", '-DPYBIND11_COMPILER_TYPE=\\"_stock\\"'] if stock else ["-O3"] if op.is_ours else AS_CLANGS_O1
    versions = [f"-DVERSION_GE_1_{minor}" for minor in (1, 3, 5)]
    cpp_extension.load(
        title,
        list(map(str, units)),
        extra_cflags=[
            *host,
            "-DBF16_AVAILABLE",
            "-fno-gnu-unique",
            "-ffunction-sections",
            "-fvisibility=hidden",
            *versions,
        ],
        extra_cuda_cflags=[*CUDA_FLAGS, *versions, *["--use_fast_math"] * fast_math],
        extra_ldflags=["-lcublas", "-lcurand", "-Wl,--gc-sections"],
        extra_include_paths=[str(folder / path) for path in (".", *op.include_dirs)],
        build_directory=str(folder),
        is_python_module=False,
    )
    return folder / f"{title}.so"


@functools.cache
def module(name, stock=False):
    title, path = build(name, stock)
    spec = importlib.util.spec_from_file_location(name if name in OWN else title, path)
    is_active, hook.is_active = hook.is_active, lambda: True  # transformer_inference asks
    try:
        spec.loader.exec_module(loaded := importlib.util.module_from_spec(spec))
    finally:
        hook.is_active = is_active
    return loaded


def turn_on(stock=False):
    """Gives DeepSpeed's builders these libraries. Unless `stock`, it also does what the hook does for models."""
    base = next(cls for cls in type(builders()["fused_adam"]).__mro__ if cls.__name__ == "OpBuilder")
    for cls in (base, OwnBuilder):
        cls.load = lambda builder, verbose=False: module(builder.name, stock and builder.name not in OWN)
    for ours, watched, *_ in () if stock else hook.PYTHON_FIXES.values():
        if ours.startswith(("models.", "serving.")):
            importlib.import_module(f"ds_rocm_compat.{ours}").apply(importlib.import_module(watched))


def build_all(names, with_stock=True):
    jobs = [
        (name, stock) for name in names for stock in (False, True) if not stock or with_stock and name in WITH_STOCK
    ]
    with ProcessPoolExecutor(max(os.cpu_count() // 2, 1), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(build, *zip(*jobs)))


def verify(names, full):
    torch.set_num_threads(4)  # the references are small
    OwnBuilder.load = lambda builder: module(builder.name)  # one of our ops calls another
    failed = 0
    for name in names:
        results = [(case, run_case(module(name), case, 0)) for case in cases_of(name, full, seed=0)]
        failures = [(case, result) for case, result in results if result["status"] not in ("ok", "absent")]
        for case, result in failures[:20]:
            print(case.function, case.dtype, case.label, result)
        print(f"{name}: {len(failures)} of {len(results)} cases failed", flush=True)
        failed += len(failures)
    return bool(failed)


def check(names):
    import pytest

    turn_on()
    os.chdir(CHECKS)
    sys.path.insert(0, str(CHECKS))
    return pytest.main(
        [
            "--noconftest",
            "-p",
            "in_stack",
            "-q",
            "--tb=short",
            "--disable-warnings",
            *(f"check_{name}.py" for name in names),
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=("build", "verify", "check"))
    parser.add_argument("names", nargs="*", metavar="NAME", default=GPU_OP_NAMES)
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--without-stock", action="store_true")
    options = parser.parse_args()
    if options.job == "build":
        build_all(options.names, not options.without_stock)
    else:
        sys.exit(verify(options.names, options.full) if options.job == "verify" else check(options.names))
