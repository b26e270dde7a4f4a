import pytest
from stacks import NEWEST, OLDEST

from ds_rocm_compat import hook
from ds_rocm_compat.fixes.catalog import FIXES


@pytest.mark.parametrize(
    "arguments",
    [[], ["bild"], ["build", "no_such_op"], ["verify", "gds"], ["cache"], ["cache", "prune", "--days=-1"]],
    ids=str,
)
def test_bad_usage_exits_with_2(arguments):
    assert "usage:" in NEWEST.run("ds-rocm-compat", *arguments, status=2).stderr


@pytest.mark.parametrize(("stack", "applies"), [(OLDEST, True), (NEWEST, False)], ids=str)
def test_fixes_says_what_applies_here_and_why(stack, applies):
    rows = {row["id"]: row for row in stack.cli_json("fixes")["fixes"]}
    assert list(rows) == [*hook.PYTHON_FIXES, *(fix.id for fix in FIXES)]
    assert all(row["summary"] and row["symptom"] and row["why"] for row in rows.values())
    assert rows["llama-residual"]["applies"] == (not applies)
    assert rows["rocm-builder"]["applies"] and not rows["elastic-imports"]["applies"]
    assert rows["hipify-names"]["applies"] == applies
    assert "hipify" in rows["hipify-names"]["why"]
    assert "inference_core_ops" in rows["short-block-reduction"]["ops"]


def test_verify_prints_a_table():
    lines = NEWEST.run("ds-rocm-compat", "verify", "spatial_inference").stdout.splitlines()
    assert lines[0].split() == ["op", "function", "dtype", "cases", "worst", "error"]
    assert lines[1].split()[:3] == ["spatial_inference", "nhwc_bias_add", "bf16"]
    assert lines[-1] == "0 of 27 cases failed"


def test_the_version_is_told():
    assert NEWEST.run("ds-rocm-compat", "--version").stdout == "ds-rocm-compat 0.2.0\n"
    assert (
        NEWEST.cli_json("cache", "list")["version"] == NEWEST.cli_json("build", "gds", status=1)["version"] == "0.2.0"
    )


def test_errors_are_json_too():
    assert "no GPU" in NEWEST.cli_json("verify", status=1, DS_ROCM_RIG_GPUS="")["error"]
    assert "CUTLASS" in NEWEST.cli_json("build", "evoformer_attn", status=1)["error"]
