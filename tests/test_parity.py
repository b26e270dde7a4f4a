"""The cases of `verify`, on the CPU runtime."""

import json

import pytest
from stacks import CLUSTER, CORNERS, MAIN_OPS, NEWEST, OLDEST, SCRIPTS

from ds_rocm_compat.adapter.support import UNSUPPORTED
from ds_rocm_compat.recipe.catalog import FIXES

OTHER_OPS = (
    "fused_adam",
    "fused_lamb",
    "fused_lion",
    "quantizer",
    "fp_quantizer",
    "random_ltd",
    "spatial_inference",
    "ragged_ops",
    "transformer",
)
SLOW_TO_BUILD = ("fp_quantizer", "transformer")
FULL = pytest.mark.full
# These launch no kernel of the op's own: they manage memory, raise, or use torch's operators alone.
NO_KERNEL = (
    "allocate_workspace",
    "add_padding",
    "pad_transform",
    "bias_residual",
    "dequantize",
    "einsum",
    "vector_matmul",
)
NO_KERNEL += ("apply_rotary_pos_emb", "blas_", "create_handle", "cuda_wf6af16_linear", "preprocess_weight")


@pytest.mark.parametrize("stack", CORNERS, ids=str)
def test_the_full_sweep_of_the_main_ops(stack):
    report = stack.cli_json("verify", "--full", status=None)
    assert report["failures"] == []
    assert report["cases"] > 10000
    assert report["machine"]["arch"].startswith(stack.gpu)


@pytest.mark.parametrize("stack", CORNERS, ids=str)
def test_every_exported_function_has_a_case_and_launches_its_kernels(stack):
    for launches in stack.script("launches", *MAIN_OPS).values():
        assert [name for name, count in launches.items() if count is None] == []
        assert [name for name, count in launches.items() if not count and not name.startswith(NO_KERNEL)] == []


@pytest.mark.parametrize("op", [pytest.param(op, marks=FULL if op in SLOW_TO_BUILD else ()) for op in OTHER_OPS])
def test_the_other_ops(op):
    assert NEWEST.cli_json("verify", op, status=None)["failures"] == []


@FULL
@pytest.mark.parametrize("stack", [NEWEST, OLDEST.but(deepspeed="0.14.0"), CLUSTER], ids=str)
def test_the_full_sweep_of_every_other_op(stack):
    ops = [op for op in (*OTHER_OPS, "stochastic_transformer") if (stack.deepspeed, op) != ("0.14.0", "fp_quantizer")]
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
    report = stack.run("ds_report").stdout
    for line in report.splitlines():
        if line.split(" ")[0] in (*UNSUPPORTED, *MAIN_OPS, *OTHER_OPS) and "...." in line:
            assert ("OKAY" in line) == (line.split(" ")[0] not in UNSUPPORTED), line


# For each fix: a stack and op on which `verify` fails without it, and what it says then.
SYMPTOMS = {
    "short-block-reduction": (NEWEST, "inference_core_ops", "width=136"),
    "compat-header": (OLDEST, "inference_core_ops", "failed"),
    "warp-32": (OLDEST, "inference_core_ops", "Tile size"),
    "hipblas-calls": (OLDEST, "transformer_inference", "pt_binding.cpp failed"),
    "hipify-names": (OLDEST, "inference_core_ops", "cuda_bf16.h"),
    "rms-norm-scale": (NEWEST, "transformer_inference", "rms_norm_rounds_twice_at_most"),
    "inference-entry-points": (NEWEST, "transformer_inference", "bias_residual"),
    "core-entry-points": (NEWEST, "inference_core_ops", "blas_4d_matmul"),
    "gated-template": (OLDEST, "inference_core_ops", "gated_act_fn"),
    "fp6-refusal": (NEWEST, "inference_core_ops", "failed"),
    "half-infinities": (CLUSTER, "quantizer", "quantize"),
    "optimizer-lists": (NEWEST, "fused_lion", "(7, 0, 300, 0)"),
    "optimizer-layouts": (NEWEST, "fused_adam", "mixed_layouts"),
    "lamb-empty-tensor": (NEWEST, "fused_lamb", "lamb_of_nothing"),
    "quantizer-entry-points": (NEWEST, "quantizer", "size=16392"),
    "fp-quantizer-bounds": (NEWEST, "fp_quantizer", "out of bounds"),
    "random-ltd-entry-points": (NEWEST, "random_ltd", "mask_gather_bert"),
    "spatial-entry-points": (NEWEST, "spatial_inference", "crashed"),
    "gemm-algorithm": (CLUSTER, "transformer", "forward_and_backward"),
    "stochastic-barriers": (NEWEST, "stochastic_transformer", "forward_and_backward"),
    "training-layer-limits": (NEWEST, "transformer", "heads=5"),
}
IN_CI = ("short-block-reduction", "spatial-entry-points")
TESTED_ELSEWHERE = {
    "rocm-builder": "test_stock.py",
    "hipblas-link": "test_matrix.py",
    "hiprand-link": "test_prebuild.py",
    "bf16-rounding": "test_headers.py",
    "injected-layers": "test_injection.py",
    "inference-engine": "test_injection.py",
    "hybrid-engine": "test_injection.py",
    "llama-residual": "test_injection.py",
    "tensor-data": "test_prebuild.py",
    "inductor-without-gpu": "test_no_gpu.py",
    "locked-tensor-size": "test_cpu_ops.py",
    "lion-sign-mask": "test_cpu_ops.py",
    "adagrad-weight-decay": "test_cpu_ops.py",
    "strided-parameters": "test_cpu_ops.py",
    "elastic-imports": "test_hook.py",
    "norm-launch-bounds": "test_matrix.py",
    "lean-binding": "benchmark.py",
    "unreached-code": "benchmark.py",
}


def test_every_fix_has_a_test():
    assert {fix.id for fix in FIXES} == {*SYMPTOMS, *TESTED_ELSEWHERE}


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
