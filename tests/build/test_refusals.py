"""Stacks and sources that we do not know."""

import pytest
from stacks import APPS_PINS, NEWEST, OLDEST


def test_an_untested_stack_is_tried(tiny):
    result = tiny.load(NEWEST.but(gpu="gfx908"))
    assert result["answer"] == 42
    assert "untested, but trying: gfx908" in result["stderr"]


def test_a_source_that_a_fix_does_not_recognise_stops_the_build(private):
    header = private.site_packages / "deepspeed/inference/v2/kernels/includes/reduction_utils.h"
    header.write_text(header.read_text().replace("total_threads / hw_warp_size", "total_threads >> 5"))
    error = private.script("load", "inference_core_ops")["inference_core_ops"]["error"]
    assert (
        "short-block-reduction does not recognise" in error and "reduction_utils.h" in error and "pip install" in error
    )
    assert len(error) < 600
    assert private.cli_json("fixes", status=1)["errors"] == [error]


@pytest.mark.parametrize("stack", [OLDEST.but(deepspeed="0.13.5"), *APPS_PINS], ids=str)
def test_an_older_deepspeed_imports_and_is_refused_at_load(stack):
    code = "from deepspeed.ops.op_builder import InferenceBuilder; InferenceBuilder().load()"
    error = stack.python(code, status=1).stderr.splitlines()[-1]
    assert f"{stack.deepspeed} is too old" in error
    assert "pip install 'deepspeed>=0.14.0'" in error
