"""What users get without us. Each of these stacks passes with us, in test_matrix.py."""

import re

import pytest
from stacks import CLUSTER, NEWEST, NEWEST_DEEPSPEED, OLDEST


@pytest.mark.parametrize(
    ("stack", "op", "symptom"),
    [
        (OLDEST, "transformer_inference", "rocblas_|wavefront size"),
        (OLDEST.but(deepspeed=NEWEST_DEEPSPEED), "transformer_inference", "cublasGemmAlgo_t"),
        (NEWEST, "inference_core_ops", "not supported on ROCm"),
    ],
    ids=str,
)
def test_stock_fails_to_build(stack, op, symptom):
    error = stack.but(stock=True).script("load", op, MAX_JOBS=2)[op]["error"]
    assert re.search(symptom, error), error[-3000:]


def test_stock_lacks_bf16_conversions(tmp_path):
    stock, ninja, op = CLUSTER.but(stock=True), tmp_path / "ninja", "inference_core_ops"
    # Several files fail, each in its own way, and ninja's order varies. So it builds just one.
    ninja.write_text('#!/bin/sh\nexec "$VIRTUAL_ENV/bin/ninja" "$@" $(grep -so "rms_norm\\w*.cuda.o" build.ninja)\n')
    ninja.chmod(0o755)
    error = stock.script("load", op, PATH=f"{tmp_path}:{stock.variables['PATH']}")[op]["error"]
    assert "use of undeclared identifier '__ll2bfloat16_rn'" in error, error[-3000:]


@pytest.mark.full
def test_stock_builds_transformer_inference_without_bf16():
    exports = NEWEST.but(stock=True).script("load", "transformer_inference", MAX_JOBS=2)["transformer_inference"][
        "exports"
    ]
    assert "softmax_fp16" in exports
    assert not [name for name in exports if "bf16" in name]
