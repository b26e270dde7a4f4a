"""Stacks and sources that we do not know."""

from stacks import NEWEST


def test_an_untested_stack_is_tried(tiny):
    result = tiny.load(NEWEST.but(rocm="6.4", gpu="gfx90a"))
    assert result["answer"] == 42
    assert "untested, but trying: ROCm 6.4, gfx90a" in result["stderr"]


def test_a_source_that_a_fix_does_not_recognise_stops_the_build(private):
    header = private.site_packages / "deepspeed/inference/v2/kernels/includes/reduction_utils.h"
    header.write_text(header.read_text().replace("total_threads / hw_warp_size", "total_threads >> 5"))
    error = private.script("load", "inference_core_ops")["inference_core_ops"]["error"]
    assert (
        "short-block-reduction does not recognise" in error and "reduction_utils.h" in error and "pip install" in error
    )
    assert len(error) < 600
    assert private.cli_json("fixes", status=1)["errors"] == [error]


def test_an_older_deepspeed_imports_and_is_refused_at_load():
    error = NEWEST.but(deepspeed="0.13.5", torch="2.3.0", transformers="none").script("load", "transformer_inference")
    assert "0.13.5 is too old" in error["transformer_inference"]["error"]
    assert "pip install 'deepspeed>=0.14.0'" in error["transformer_inference"]["error"]
