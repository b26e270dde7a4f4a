"""Both main ops on every stack of the matrix. CI runs the two corners of ROCm 6, and the latest stack."""

import re
import subprocess
import sys

import pytest
from code_objects import archs_in, code_objects, gemv_costs, instructions, kernel_resources
from rig import amd_runtime
from rig.registries import conda_env, wheel_files
from rig.store import call
from stacks import (
    CORNERS,
    FROM_PIP,
    FUSED,
    LATEST,
    MAIN_OPS,
    MATRIX,
    NEWEST,
    NEWEST_DEEPSPEED,
    OLD_ABI,
    OLDEST,
    SCRIPTS,
    TESTS,
    Stack,
    last_json,
)

from ds_rocm_compat.fixes.building import WITHOUT_MATH_LIBRARIES
from ds_rocm_compat.ops import EXPERTS, OPS, RAGGED
from ds_rocm_compat.system.stack import TESTED, TESTED_ARCHS, minor_of

BINDINGS = {
    "transformer_inference": "ops/csrc/transformer/inference/csrc/pt_binding.cpp",
    "inference_core_ops": "inference/v2/kernels/core_ops/core_ops.cpp",
}


def nvidia_exports(stack, op):
    source = (stack.site_packages / "deepspeed" / BINDINGS[op]).read_text()
    definitions = re.findall(r'm\.def\(\s*"(\w+)"( #_name)?', source)
    return {name + suffix for name, typed in definitions for suffix in (("fp32", "fp16", "bf16") if typed else ("",))}


def snapshot(stack):
    return {
        path: path.stat().st_mtime_ns
        for path in (stack.site_packages / "deepspeed").rglob("*.*")
        if "__pycache__" not in path.parts
    }


@pytest.mark.parametrize(
    "stack",
    [pytest.param(stack, marks=() if stack in (*CORNERS, LATEST) else pytest.mark.full) for stack in MATRIX],
    ids=str,
)
def test_both_ops_build_load_and_verify(stack):
    before = snapshot(stack)
    for op, module in stack.script("load", *MAIN_OPS).items():
        assert "error" not in module, module["error"]
        assert set(module["exports"]) == nvidia_exports(stack, op)
        if stack.deepspeed == NEWEST_DEEPSPEED:
            assert sorted(module["exports"]) == (TESTS / f"reference/{op}_symbols.txt").read_text().split()
        assert archs_in(module["file"]) == {stack.gpu}
        assert "hipblas" not in stack.run("readelf", "-d", module["file"]).stdout
    assert snapshot(stack) == before
    if stack in CORNERS:  # test_parity.py runs the full sweep there, which has these cases
        return
    report = stack.cli_json("verify", status=None)
    assert report["failures"] == [] and report["cases"] > 700
    assert {row["op"] for row in report["functions"]} == {*MAIN_OPS, FUSED}
    machine = report["machine"]
    assert (machine["deepspeed"], machine["arch"].split(":")[0]) == (stack.deepspeed, stack.gpu)
    assert machine["torch"].startswith(stack.torch) and f"+rocm{stack.rocm}" in machine["torch"]


@pytest.mark.full
def test_every_arch_compiles():
    for library in LATEST.cli_json("build", "--arch", ",".join(TESTED_ARCHS))["libraries"].values():
        assert archs_in(library) == set(TESTED_ARCHS)


def test_the_oldest_python():
    stack = NEWEST.but(python_version="3.9")
    assert stack.cli_json("doctor")["checks"][0]["detail"].startswith("3.9.")
    assert stack.cli_json("fixes")["errors"] == []
    assert stack.cli_json("verify", "spatial_inference", FUSED)["failures"] == []
    stack.check("families", "-k", "each_dtype or sampling")


@pytest.mark.full
def test_the_lean_binding_spares_the_compiler(tmp_path):
    def peak_memory(*command):
        code = """
            import resource, subprocess, sys
            subprocess.run(sys.argv[1:], check=True)
            print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
        """
        run = NEWEST.python(code, *command, "build", "fused_lion", DS_ROCM_COMPAT_CACHE=tmp_path / command[0])
        return int(run.stdout.split()[-1])

    assert peak_memory("python", SCRIPTS / "without_fix.py", "lean-binding") > 1.2 * peak_memory("ds-rocm-compat")


def spilling_kernels(library):
    resources = kernel_resources(library)
    assert resources
    return [name for name, (_, scratch) in resources.items() if scratch]


@pytest.mark.parametrize("stack", CORNERS, ids=str)
def test_no_kernel_spills(stack):
    for module in stack.script("load", *MAIN_OPS, RAGGED, EXPERTS).values():
        assert spilling_kernels(module["file"]) == []


@pytest.mark.parametrize("stack", CORNERS, ids=str)
def test_the_fused_kernels_use_no_scratch_and_load_16_bytes_at_a_time(stack):
    library = stack.cli_json("build", FUSED)["libraries"][FUSED]
    assert spilling_kernels(library) == []
    # The variants that take one element at a time are for widths that no real model has.
    hot = {
        name: code
        for name, code in instructions(library).items()
        if re.search(r"product_\w+<.*, [48], (1|4|true)|attend_", name)
    }
    assert len(hot) == 24
    for name, code in hot.items():
        assert code.count("global_load_dwordx4") + code.count("global_load_b128") >= 4, name
        assert not [instruction for instruction in code if instruction.startswith("flat_")], name


def test_the_row_gemv_keeps_up_with_an_mi300s_memory():
    costs = gemv_costs(NEWEST.cli_json("build", FUSED)["libraries"][FUSED])
    for weights in ("Float16", "BFloat16"):
        assert 24 <= costs["rows", weights, 4][0] <= 60  # two multiply-adds to an instruction, and the widening
        assert costs["rows", weights, 1][1] <= 64  # registers, for all 8 waves


def test_the_matrix_covers_what_we_support():
    rows = {(stack.rocm, stack.gpu) for stack in MATRIX}
    assert rows >= {(f"6.{minor}", gpu) for minor in range(4) for gpu in ("gfx942", "gfx1100")}
    assert max((rocm for rocm, _ in rows), key=minor_of) == TESTED["ROCm"][1]
    assert {minor_of(stack.torch) for stack in MATRIX} == {(2, minor) for minor in (*range(3, 11), 12, 13, 14, 16)}
    assert {minor_of(stack.deepspeed) for stack in MATRIX} == {(0, minor) for minor in range(14, 21)}


def symbols(library, kind):
    listing = subprocess.run(["nm", "-D", kind, library], capture_output=True, text=True, check=True).stdout
    return set(re.findall(r" ((?:__)?hip[A-Z]\w+)", listing))


@pytest.mark.full
@pytest.mark.parametrize(("stack", "release"), [(OLDEST, "6.0.2"), (NEWEST, "6.3.3")], ids=str)
def test_amds_runtime_has_every_function_that_we_call(stack, release):
    real = conda_env(f"hip-runtime-{release}", f"hip-runtime-amd=={release}") / "lib/libamdhip64.so.6"
    for library in stack.cli_json("build")["libraries"].values():
        needed = symbols(library, "--undefined-only")
        assert "hipLaunchKernel" in needed
        assert needed <= symbols(real, "--defined-only")


# It imports libraries with no GPU, and prints what one of them says of a tensor on the CPU.
IMPORT_AND_CALL = """
import pathlib, sys, torch
from ds_rocm_compat.build.pipeline import import_library
modules = {name: import_library(name, pathlib.Path(path)) for name, path in zip(sys.argv[1::2], sys.argv[2::2])}
try:
    modules["transformer_inference"].rms_norm(torch.ones(1, 8), torch.ones(8), 1e-5)
except RuntimeError as error:
    print(torch._C._GLIBCXX_USE_CXX11_ABI, error)
"""
REFUSAL = "rms_norm: its tensors must be on the GPU, not on cpu"


def built(stack, *options):
    return [word for pair in stack.cli_json("build", *options)["libraries"].items() for word in pair]


def test_the_quick_cases_launch_through_amds_runtime():
    prefix, variables = amd_runtime.prefix_and_variables(LATEST.gpu)
    python = f"{LATEST.variables['VIRTUAL_ENV']}/bin/python"
    report = last_json(LATEST.run(python, SCRIPTS / "witnessed_cases.py", *built(LATEST), prefix=prefix, **variables))
    assert report["statuses"].keys() <= {"ok", "absent"} and report["statuses"]["ok"] > 700
    assert report["dispatches"] >= report["launches"] > 3000


@pytest.mark.full
@pytest.mark.parametrize("arch", [LATEST.gpu, "gfx942", "gfx1100"])
def test_rocm_10s_back_end_compiles_the_kernels_with_no_scratch(arch, tmp_path):
    llvm = wheel_files("rocm-bindings-compiler==10.0.0.0.1.2", "rocm/bindings/llvm", python="3.12") / "libLLVM.so"
    (tmp_path / "versions").write_text("AMDROCM_SYSDEPS_1.0 { global: *; };")
    # It wants AMD's own builds of zlib and zstd, and calls neither here.
    wanted = re.findall(r"U (\w+)@AMDROCM_SYSDEPS", call("nm", "--dynamic", llvm))
    (tmp_path / "traps.c").write_text("".join(f"void {name}() {{ __builtin_trap(); }}\n" for name in wanted))
    for name in ("z", "zstd"):
        library = f"librocm_sysdeps_{name}.so.1"
        call("gcc", "-shared", "-fPIC", "traps.c", "-Wl,--version-script=versions", "-o", library, cwd=tmp_path)
    code, bitcode, compiled = (tmp_path / name for name in ("code", "bitcode", "compiled"))
    for library in built(LATEST.but(gpu=arch))[1::2]:
        kernels = {}
        for content in code_objects(library):
            code.write_bytes(content)
            call(LATEST.rocm_root / "llvm/bin/llvm-objcopy", f"--dump-section=.llvmbc={bitcode}", code, "/dev/null")
            call(
                sys.executable,
                SCRIPTS / "amd_back_end.py",
                llvm,
                arch,
                bitcode,
                compiled,
                LD_LIBRARY_PATH=str(tmp_path),
            )
            kernels |= kernel_resources(compiled)
        assert kernels.keys() == kernel_resources(library).keys() and len(kernels) > 10
        assert [name for name, (_, scratch) in kernels.items() if scratch] == []


WITH_HIPS_HEADERS_ALONE = [name for name, facts in OPS.items() if facts.cases and not facts.links]


@pytest.mark.parametrize(
    ("stack", "ops"),
    [
        (FROM_PIP.but(torch=LATEST.torch), ["fused_adam", "inference_core_ops"]),
        pytest.param(FROM_PIP, WITH_HIPS_HEADERS_ALONE, marks=pytest.mark.full),
    ],
    ids=lambda value: str(value) if isinstance(value, Stack) else f"{len(value)}-ops",
)
def test_pips_rocm_is_enough(stack, ops):
    report = stack.cli_json("verify", *ops, status=None)
    assert report["failures"] == [] and {row["op"] for row in report["functions"]} == set(ops)


@pytest.mark.full
@pytest.mark.parametrize(
    ("fix", "op"), [("no-cuda-context", "fused_adam"), *((fix, op) for fix, op in WITHOUT_MATH_LIBRARIES.items())]
)
def test_pips_rocm_is_not_enough_without_a_fix(fix, op, tmp_path):
    command = ("python", SCRIPTS / "without_fix.py", fix, "build", op)
    result = FROM_PIP.but(torch=LATEST.torch).run(*command, status=1, DS_ROCM_COMPAT_CACHE=tmp_path)
    assert re.search(r"'hip(blas|rand|sparse)\S*' file not found", result.stderr)


@pytest.mark.full
def test_torchs_old_abi():
    assert OLD_ABI.python(IMPORT_AND_CALL, *built(OLD_ABI, "--arch=gfx1100")).stdout == f"False {REFUSAL}\n"
