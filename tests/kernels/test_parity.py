"""The cases of `verify`, on the CPU runtime."""

import json

import pytest
from stacks import CLUSTER, CORNERS, INTEGERS, LATEST, MAIN_OPS, NEWEST, OLDEST, SCRIPTS, TESTS, UNSUPPORTED

from ds_rocm_compat.fixes.building import WITHOUT_MATH_LIBRARIES
from ds_rocm_compat.fixes.catalog import FIXES
from ds_rocm_compat.ops import DEFAULT_OPS, OPS

OTHER_OPS = [name for name, facts in OPS.items() if facts.cases and name not in DEFAULT_OPS]
FULL = pytest.mark.full
# These launch no kernel of the op's own: they only call torch's products, or do nothing.
NO_KERNEL = ("einsum", "blas_4d_matmul", "create_handle")


@pytest.mark.parametrize("stack", CORNERS, ids=str)
def test_the_full_sweep_of_the_main_ops(stack):
    report = stack.cli_json("verify", "--full", status=None, DS_ROCM_RIG_SHUFFLE=1)
    assert report["failures"] == []
    assert report["cases"] > 10000
    assert report["machine"]["arch"].startswith(stack.gpu)


@pytest.mark.parametrize("stack", CORNERS, ids=str)
def test_every_exported_function_has_a_case_and_launches_its_kernels(stack):
    for launches in stack.script("launches", *MAIN_OPS).values():
        assert [name for name, count in launches.items() if count is None] == []
        assert [name for name, count in launches.items() if not count and not name.startswith(NO_KERNEL)] == []


@pytest.mark.parametrize("fault", ["one mask", "gaps", "large heads"])
def test_the_known_faults_of_torchs_attention_are_avoided(fault):
    report = NEWEST.script("faulty_attention", fault)
    assert report["failed"] == [] and report["calls"] > 20


@FULL
def test_verify_shows_a_mask_that_is_ignored_on_a_torch_that_we_trust():
    failed = " ".join(NEWEST.but(torch="2.7").script("faulty_attention", "one mask")["failed"])
    assert all(part in failed for part in ("softmax_context", "step", "llama", "bert"))


@pytest.mark.parametrize("op", [pytest.param(op, marks=FULL if "stochastic" in op else ()) for op in OTHER_OPS])
def test_the_other_ops(op):
    report = NEWEST.cli_json("verify", op, status=None)
    assert report["failures"] == [] and {row["op"] for row in report["functions"]} == {op}


@FULL
@pytest.mark.parametrize("stack", [NEWEST, OLDEST.but(deepspeed="0.14.0"), CLUSTER, LATEST], ids=str)
def test_the_full_sweep_of_every_other_op(stack):
    ops = [op for op in OTHER_OPS if (stack.deepspeed, op) != ("0.14.0", "fp_quantizer")]
    assert stack.cli_json("verify", *ops, "--full", status=None)["failures"] == []
    for launches in stack.script("launches", *ops).values():
        assert [name for name, count in launches.items() if count is None] == []


@pytest.mark.parametrize("stack", CORNERS, ids=str)
def test_nvidia_only_ops_say_why(stack):
    ops = [finding["name"] for finding in stack.cli_json("doctor")["ops"] if finding["status"] == "can't"]
    ops = [op for op in ops if op != "dc"]  # the rig's torch has no RCCL
    assert ops and set(ops) <= set(UNSUPPORTED)
    for name, module in stack.script("load", *(op for op in ops if op != "gds")).items():
        assert UNSUPPORTED[name] in module["error"]
    verdicts = {
        line.split()[0]: "OKAY" in line for line in stack.run("ds_report").stdout.splitlines() if "...." in line
    }
    assert all(verdicts.get(op) for op in (*MAIN_OPS, *OTHER_OPS) if op not in ("fp_quantizer", INTEGERS))
    assert [verdicts.get(op) for op in ops] == [False] * len(ops)


# For each fix: a stack and op on which `verify` fails without it, and the case or the error that it reports then.
SYMPTOMS = {fix.id: (NEWEST, fix.ops[0], fix.case) for fix in FIXES if fix.case} | {
    "compat-header": (OLDEST, "quantizer", "error: "),
    "warp-32": (OLDEST, "quantizer", "Tile size"),
    "hipblas-calls": (OLDEST, "transformer", "failed"),
    "hipblas-types": (LATEST, "transformer", "hipblasDatatype_t"),
    "hipify-names": (OLDEST, "inference_core_ops", "cuda_bf16.h"),
    "ragged-entry-points": (NEWEST, "ragged_device_ops", "failed"),
    "experts-entry-points": (NEWEST, "cutlass_ops", "undefined symbol"),
    "short-block-reduction": (CLUSTER, "quantizer", "size=256"),
    "fp6-kernels": (NEWEST, "inference_core_ops", "linear_kernels"),
    "half-infinities": (CLUSTER, "quantizer", '"status": "wrong"'),
    "fp-quantizer-bounds": (NEWEST, "fp_quantizer", "out of bounds"),
    "fp-quantizer-zeros": (CLUSTER, "fp_quantizer", "zeros_and_subnormals"),
    "spatial-entry-points": (NEWEST, "spatial_inference", "crashed"),
    "gemm-algorithm": (CLUSTER, "transformer", "forward_and_backward"),
}
IN_CI = ("spatial-entry-points",)
TESTED_ELSEWHERE = dict.fromkeys(("hipblas-link", "hiprand-link"), "test_prebuild.py")  # which reads the library
TESTED_ELSEWHERE |= dict.fromkeys(WITHOUT_MATH_LIBRARIES, "test_matrix.py")


def test_every_fix_has_a_test():
    files = [path for path in TESTS.rglob("test_*.py") if path.name not in ("test_parity.py", "test_releases.py")]
    taken_out = "".join(path.read_text() for path in files)
    assert [
        fix.id for fix in FIXES if fix.id not in SYMPTOMS | TESTED_ELSEWHERE and f'"{fix.id}"' not in taken_out
    ] == []


@pytest.mark.parametrize("fix", [pytest.param(fix, marks=() if fix in IN_CI else FULL) for fix in SYMPTOMS])
def test_verify_fails_without_a_fix(fix, tmp_path):
    stack, op, symptom = SYMPTOMS[fix]
    result = stack.run(
        "python", SCRIPTS / "without_fix.py", fix, "verify", op, "--json", status=1, DS_ROCM_COMPAT_CACHE=tmp_path
    )
    report = json.loads(result.stdout)
    assert symptom in json.dumps(report["failures"])
    if symptom == "crashed":
        assert any(row["failed"] < row["cases"] for row in report["functions"])  # it went on after the crash


def failures_of(report, function, dtype):
    return " ".join(
        item["case"] for item in report["failures"] if (item["function"], item["dtype"]) == (function, dtype)
    )


@FULL
@pytest.mark.parametrize("gpu", ["gfx942", "gfx1100"])
def test_stock_fails_where_it_is_known_to(gpu):
    """Stock builds transformer_inference here, and refuses inference_core_ops."""
    stack = NEWEST.but(stock=True, gpu=gpu)
    report = stack.cli_json(
        "verify", "transformer_inference", status=1, PYTHONPATH="../src", DS_ROCM_COMPAT=0, MAX_JOBS=2
    )
    print(f"stock on {gpu}: {len(report['failures'])} of {report['cases']} cases fail")
    assert all(row["failed"] for row in report["functions"] if row["dtype"] == "bf16")
    assert "width=72" in failures_of(report, "layer_norm", "fp32")
    assert "width=16392" in failures_of(report, "rms_norm", "fp16")
    assert ("width=1024" in failures_of(report, "layer_norm", "fp16")) == (gpu == "gfx942")  # shared memory, at wave 64
    assert "keys=8200" in failures_of(report, "softmax_fp16", "fp16")
    assert "head_size=256" in failures_of(report, "softmax_context_fp32", "fp32") or gpu == "gfx942"
    assert "more_tokens" in failures_of(report, "allocate_workspace_fp16", "fp16")
    assert "larger_batch" in failures_of(report, "allocate_workspace_fp16", "fp16")
    assert failures_of(report, "bias_residual_fp16", "fp16") and failures_of(report, "dequantize_fp32", "fp32")
    assert "width=768" not in failures_of(report, "bias_gelu_fp16", "fp16")
