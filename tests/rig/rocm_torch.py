"""Turns conda-forge's CPU torch into one that passes for a ROCm build."""

from __future__ import annotations

import os
import re
import shutil
import struct
import tempfile
from pathlib import Path

from . import cpu_runtime, rocm
from .registries import conda_env
from .store import RIG, RigError, call, digest, made, replace_file

BACKEND = RIG / "torch_backend"
PYTHON = "3.11"
RELEASES = {
    "2.3": "2.3.0",
    "2.4": "2.4.1",
    "2.5": "2.5.1",
    "2.6": "2.6.0",
    "2.7": "2.7.1",
    "2.8": "2.8.0",
    "2.9": "2.9.1",
    "2.10": "2.10.0",
    "2.12": "2.12.1",
    "2.13": "2.13.0",
    "2.14": "2.14.1",
    "2.15": "2.15.0+cuda",  # conda-forge lacks these two
    "2.16": "2.16.0+cuda",
    "old-abi": "2.3.1+pypi",  # it can build and load ops, but has no GPU
}
ONLY_WITH_PYTHON = {"2.14.1": "3.13"}
# What DeepSpeed needs in one release or another, and what installing and testing this project needs.
PACKAGES = """
    einops hjson msgpack ninja nvidia-ml-py packaging psutil py-cpuinfo pydantic tqdm wheel
    editables filelock hatchling pytest unidiff
""".split()
HIPIFY = """
import sys
from torch.utils.hipify.hipify_python import hipify
hipify(sys.argv[1], output_directory=sys.argv[1], show_progress=False)
"""
VERSION_FOOTER = """
import ctypes as _ctypes, os as _os  # rig
hip = _os.environ.get("DS_ROCM_RIG_TORCH_HIP", "6.2.41134") or None
if hip:
    rocm = _os.environ.get("DS_ROCM_RIG_TORCH_ROCM")
    __version__, cuda = "{version}+rocm" + (rocm or hip).rsplit(".", 1)[0], None
    _lib = _os.path.join(_os.path.dirname(__file__), "lib")
    _ctypes.CDLL(_lib + "/libc10.so")  # brings the C++ library that torch needs, which may be newer than the system's
    for _name in ("hipblas", "hiprand"):  # stock DeepSpeed counts on them, and does not link them
        _ctypes.CDLL(f"{runtime}/lib{{_name}}.so", _ctypes.RTLD_GLOBAL)
    _ctypes.CDLL(_lib + "/libtorch_hip.so")  # before torch looks for a GPU
"""
INIT_FOOTER = """
if version.hip:  # rig
    from . import rig_gpu
"""
# With a GPU, inductor asks Triton's driver for its options when it is imported. The official wheels bring Triton.
TRITON_FOOTER = """
import torch as _torch  # rig
if _torch.cuda.is_available():
    get_backend_options = lambda: {}
"""


def site_packages(prefix: Path) -> Path:
    return next(path for path in prefix.glob("lib/python3.*/site-packages") if not path.parent.is_symlink())


def _minor(version: str) -> int:
    return int(version.split(".")[1])


def _conda_spec(version: str) -> str:
    if _minor(version) < 10:
        return f"pytorch-cpu=={version}"
    return f"pytorch =={version} cpu_{'mkl' if _minor(version) in (12, 14) else 'generic'}*"


def prepare(release: str, python: str) -> Path:
    """The prefix of an environment with this torch."""
    version = RELEASES.get(release, release)
    if not re.fullmatch(r"2\.\d+\.\d+(\+pypi|\+cuda)?", version):
        raise RigError(f"--torch takes {', '.join(RELEASES)} or a full version such as 2.3.1")
    python = ONLY_WITH_PYTHON.get(version, python)
    name = f"torch-{version}" + ("" if python == PYTHON else f"-python-{python}")
    version, _, from_pypi = version.partition("+")
    is_old_abi = from_pypi == "pypi"
    numpy = "numpy<2" if version.startswith("2.3.") else "numpy"
    from_conda, packages = ([], [f"torch=={version}", *PACKAGES]) if from_pypi else ([_conda_spec(version)], PACKAGES)
    prefix = conda_env(name, *from_conda, f"python={python}", "setuptools<80", "pip", numpy)
    torch = site_packages(prefix) / "torch"
    pip = (prefix / "bin/python", "-m", "pip")
    runtime = cpu_runtime.libraries()
    made(f"{prefix.name}/rig/packages", lambda _: call(*pip, "install", *packages), " ".join(packages))
    if from_pypi == "cuda":
        made(f"{prefix.name}/rig/no-cuda", lambda _: _take_cuda_out(torch))
    made(f"{prefix.name}/rig/headers", lambda _: _hipify_headers(prefix, torch))
    made(
        f"{prefix.name}/rig/libraries",
        lambda _: _build_libraries(torch, runtime, is_old_abi, bundles_rocm=from_pypi != "cuda"),
        digest(*sorted(BACKEND.glob("*.cpp"))),
    )
    made(
        f"{prefix.name}/rig/python",
        lambda _: _add_python(torch, version, runtime, is_old_abi),
        digest(Path(__file__), BACKEND / "rig_gpu.py"),
    )
    return prefix


def _take_cuda_out(torch: Path) -> None:
    """These libraries register their device and its operators as they load. That leaves no room for the rig's."""
    size_of_initialisers = struct.pack("<Q", 27)  # DT_INIT_ARRAYSZ
    for name in ("c10_cuda", "torch_cuda", "torch_nvshmem"):
        path = torch / f"lib/lib{name}.so"
        start = int(re.findall(r"at offset (0x\w+)", call("readelf", "--dynamic", path))[0], 16)
        with open(path, "r+b") as file:
            file.seek(start)
            while file.read(16)[:8] != size_of_initialisers:
                pass
            file.seek(-8, os.SEEK_CUR)
            file.write(bytes(8))
    overrides = torch / "_native/__init__.py"  # of those operators
    replace_file(overrides, overrides.read_text().replace("registry._register_all_overrides()", "pass"))


def _hipify_headers(prefix: Path, torch: Path) -> None:
    include = torch / "include"
    for name in ("ATen", "c10", "caffe2", "torch", "pybind11", "fmt"):  # conda keeps some only in the prefix
        if not (include / name).exists() and (prefix / "include" / name).exists():
            (include / name).symlink_to(prefix / "include" / name)
    with tempfile.TemporaryDirectory() as scratch:
        # Laid out as in torch's repository, which is what hipify goes by.
        trees = {"c10": Path(scratch, "c10"), "ATen": Path(scratch, "aten/src/ATen")}
        for name, tree in trees.items():
            shutil.copytree(include / name / "cuda", tree / "cuda")
        replace_file(
            trees["c10"] / "cuda/impl/cuda_cmake_macros.h", "#pragma once\n#define C10_CUDA_BUILD_SHARED_LIBS\n"
        )
        config = {"CUDNN": 0, "CUSPARSELT": 0, "HIPSPARSELT": 0, "ROCM": 1, "MAGMA": 0}
        replace_file(
            trees["ATen"] / "cuda/CUDAConfig.h",
            "".join(f"#define AT_{name}_ENABLED() {on}\n" for name, on in config.items()),
        )
        call(prefix / "bin/python", "-c", HIPIFY, scratch, DS_ROCM_RIG_TORCH_HIP="")
        for name, tree in trees.items():
            for header in (tree / "hip").rglob("*.*"):
                replace_file(include / name / header.relative_to(tree), header.read_text())


def _build_libraries(torch: Path, runtime: Path, is_old_abi: bool, bundles_rocm: bool) -> None:
    """PyPI's torch with the old C++ ABI keeps its own "cuda" device."""
    lib = torch / "lib"
    for library in runtime.glob("*.so") if bundles_rocm else ():  # as the official wheels did, up to ROCm 7.2
        (lib / library.name).unlink(missing_ok=True)
        (lib / library.name).symlink_to(library)
    includes = (
        torch / "include",
        torch / "include/torch/csrc/api/include",
        cpu_runtime.SOURCES,
        rocm.assemble("6.2").root / "include",
    )
    flags = [
        "-std=c++20",
        "-O0",
        "-shared",
        "-fPIC",
        "-D__HIP_PLATFORM_AMD__",
        "-DUSE_ROCM",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(not is_old_abi)}",
        f"-DRIG_HIPIFY_V2={int('2.0.0' in (torch / 'utils/hipify/version.py').read_text())}",
        f"-DRIG_HAS_ERROR_LOG={int('ErrorLogCapture' in (torch / 'include/c10/hip/HIPException.h').read_text())}",
        *(f"-I{path}" for path in includes),
    ]
    link = [f"-L{lib}", f"-L{runtime}", f"-Wl,-rpath,$ORIGIN:{runtime}", "-Wl,--no-as-needed", "-lc10", "-lamdhip64"]
    for name, needs in (("c10_hip", []), ("torch_hip", ["-ltorch_cpu", "-lc10_hip", "-lhipblas", "-lhiprand"])):
        call(
            "g++",
            *flags,
            *(["-xc++", "/dev/null"] if is_old_abi and needs else [BACKEND / f"{name}.cpp"]),
            f"-Wl,-soname,lib{name}.so",
            "-o",
            lib / f"lib{name}.so",
            *link,
            *needs,
        )


def _add_python(torch: Path, version: str, runtime: Path, is_old_abi: bool) -> None:
    replace_file(torch / "rig_gpu.py", (BACKEND / "rig_gpu.py").read_text())
    footers = {"version.py": VERSION_FOOTER.format(version=version, runtime=runtime)}
    footers["__init__.py"] = "" if is_old_abi else INIT_FOOTER
    if _minor(version) >= 6:
        footers["_inductor/runtime/triton_helpers.py"] = TRITON_FOOTER
    for name, footer in footers.items():
        original = re.split(r"\n.*  # rig\n", (torch / name).read_text())[0]
        replace_file(torch / name, original + footer)
    call(torch.parents[3] / "bin/python", "-m", "compileall", "-q", "-l", torch)
