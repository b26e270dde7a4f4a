"""The compiler and linker commands for a staged plan.

They run in the stage, and reach everything else through links in it. hipcc hands its arguments to
a shell, so no path of the user's may appear among them.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

from ..sources import CSRC, FALLBACK_HEADERS, OURS
from ..system.stack import release_of
from ..system.toolchain import Rocm, Toolchain
from .headers import python_headers, require_math_headers
from .plan import Plan

LIBRARY = "module.so"
# What torch gives every HIP extension.
HIP_FLAGS = ("-D__HIP_PLATFORM_AMD__=1", "-DUSE_ROCM=1", "-DHIPBLAS_V2", "-fno-gpu-rdc")
DEVICE_FLAGS = ("-DCUDA_HAS_FP16=1", "-D__HIP_NO_HALF_OPERATORS__=1", "-D__HIP_NO_HALF_CONVERSIONS__=1")
# hipcc compiles the host files too, since g++ cannot read HIP's bf16 header. They only pass arguments
# on, so -O1 is enough, and they were written for g++, which lets narrowing pass.
HOST_FLAGS = ("--cuda-host-only", "-O1", "-Wno-c++11-narrowing", "-fvisibility=hidden", "-ffunction-sections")


@dataclass(frozen=True)
class Command:
    label: str
    arguments: list[str]
    variables: dict[str, str] = field(default_factory=dict)


def link_outside_folders(plan: Plan, toolchain: Toolchain, folder: Path) -> None:
    links = {"torch": plan.draft.stack.torch_folder, "python": python_headers(), f"compat/{OURS}": CSRC}
    (folder / "compat").mkdir()
    if toolchain.rocm:
        require_math_headers(toolchain.rocm, plan.op)
        links["rocm"] = toolchain.rocm.root
    for name, target in links.items():
        (folder / name).symlink_to(target)


def compile_commands(plan: Plan, toolchain: Toolchain, archs: tuple[str, ...]) -> list[Command]:
    """Longest first: a file that includes torch outweighs any other."""
    op, draft, rocm = plan.op, plan.draft, toolchain.rocm
    common = ["-fPIC", "-O3", "-std=c++17" if release_of(draft.stack.torch) < Version("2.10") else "-std=c++20"]
    common += [f"-DTORCH_EXTENSION_NAME={op.name}", "-DTORCH_API_INCLUDE_EXTENSION_H", *draft.stack.abi_flags]
    common += [f"-I{folder}" for folder in (*op.include_dirs, "compat")]
    common += [f"-isystem{folder}" for folder in ("torch/include", "torch/include/torch/csrc/api/include", "python")]
    if rocm:
        compiler = [*_hip_compiler(rocm), *HIP_FLAGS, *(f"--offload-arch={arch}" for arch in archs)]
        compiler += [f"-DROCM_VERSION_{part}={number}" for part, number in zip(("MAJOR", "MINOR"), rocm.hip_version)]
        compiler += ["-fclang-abi-compat=17"] if rocm.hip_version >= (6, 2) else []  # clang 18 mangles unlike g++
        compiler += ["-isystemrocm/include"] if rocm.root != Path("/usr") else []
        # thrust has moved, and pip's ROCm has none.
        compiler += ["-idirafterrocm/include/hipccl", f"-idiraftercompat/{OURS}{FALLBACK_HEADERS}"]
        host = [*op.host_flags, *HOST_FLAGS]
    else:
        compiler, host = toolchain.cxx, list(op.host_flags)

    def command(source: str) -> Command:
        flags = [*DEVICE_FLAGS, *op.host_flags, *op.device_flags] if source.endswith((".cu", ".hip")) else host
        # Our module knows nothing of HIP, and under hipcc torch's headers would need thrust.
        is_plain = op.is_ours and source.endswith(".cpp")
        arguments = [*toolchain.cxx, *common] if is_plain else [*compiler, *common, *flags, *draft.compile_flags]
        return Command(Path(source).name, [*arguments, "-c", source, "-o", _object(source)], _variables(rocm))

    def weight(source: str) -> tuple[bool, bool, int, int]:
        text = draft.files.get(source, "")
        variants = len(re.findall(r"\bLAUNCH_", text))  # each such macro instantiates a kernel
        return source.endswith(".cpp"), "<ATen/" in text or "<torch/" in text, variants, len(text)

    return [command(source) for source in sorted(_sources(plan), key=weight, reverse=True)]


def link_command(plan: Plan, toolchain: Toolchain) -> Command:
    op = plan.op
    # torch's folder comes first: its wheel brings the HIP libraries that this process runs on.
    libraries = ["-Ltorch/lib", "-lc10", "-ltorch_cpu", *([] if op.is_ours else ["-ltorch", "-ltorch_python"])]
    if toolchain.rocm:
        libraries += ["-Lrocm/lib", "-Lrocm/lib64", *([] if op.is_ours else ["-lc10_hip", "-ltorch_hip"])]
        libraries += [_hip_runtime(plan, toolchain.rocm)]
        libraries += ["-Wl,--gc-sections"]  # the functions that ours stand in for call kernels that we leave out
    # One binary serves as the JIT module and as the prebuilt one, which has another name.
    prebuilt_name = op.import_name.rpartition(".")[2]
    alias = [f"-Wl,--defsym=PyInit_{prebuilt_name}=PyInit_{op.name}"] if prebuilt_name != op.name else []
    flags = [*libraries, *alias, *op.link_flags, *plan.draft.link_flags]
    return Command(f"{op.name}.so", [*toolchain.cxx, "-shared", *map(_object, _sources(plan)), *flags, "-o", LIBRARY])


def _hip_compiler(rocm: Rocm) -> list[str]:
    flags = [] if rocm.compiler.name == "hipcc" else ["--rocm-path=rocm", "--hip-path=rocm", "-x", "hip"]
    bitcode = "lib/llvm/amdgcn/bitcode"  # where pip's ROCm has it, and clang does not look
    return [str(rocm.compiler), *flags, *[f"--rocm-device-lib-path=rocm/{bitcode}"] * (rocm.root / bitcode).is_dir()]


def _variables(rocm: Rocm | None) -> dict[str, str]:
    """hipcc and clang read these, which may be left over from a ROCm that pip's has replaced."""
    if not (rocm and rocm.is_from_pip):
        return {}
    return {"ROCM_PATH": "rocm", "HIP_PATH": "rocm", "HIP_CLANG_PATH": "rocm/lib/llvm/bin"}


def _hip_runtime(plan: Plan, rocm: Rocm) -> str:
    """pip's core package has it only under its versioned name."""
    versioned = rocm.root / f"lib/libamdhip64.so.{rocm.hip_version[0]}"
    has_plain = any((root / "lib/libamdhip64.so").exists() for root in (plan.draft.stack.torch_folder, rocm.root))
    return f"-l:{versioned.name}" if versioned.exists() and not has_plain else "-lamdhip64"


def _sources(plan: Plan) -> list[str]:
    return [f"compat/{name}" if name.startswith(OURS) else name for name in plan.draft.sources]


def _object(source: str) -> str:
    return source.replace("/", "-") + ".o"
