"""A fix applies exactly, sees that it is not needed, or stops the build."""

import pytest
from stacks import NEWEST

from ds_rocm_compat.recipe.edits import Draft, Patch, Rewrite, Unrecognised
from ds_rocm_compat.stack import untested

FAULT = "    const int running_warps = total_threads / hw_warp_size;\n"
HEADER = "csrc/includes/reduction_utils.h"
PATCH = Patch("short-block-reduction")


def draft_of(text, path=HEADER):
    return Draft(None, {path: f"// header\n{text}"}, [])


def test_a_hunk_is_found_wherever_it_has_moved_and_applies_once():
    draft = draft_of("\n" * 5000 + FAULT)
    assert PATCH.apply(draft).applies
    assert FAULT not in draft.files[HEADER]
    assert not PATCH.apply(draft).applies


def test_upstreams_own_mend_is_seen():
    assert PATCH.apply(draft_of("_warp_active_lanes<T>(data);\n")) == (False, "reduction_utils.h is mended")


@pytest.mark.parametrize(
    "draft", [draft_of(FAULT * 2), draft_of(FAULT.replace("int", "long")), draft_of(FAULT, "csrc/moved.h")]
)
def test_a_patch_never_applies_loosely(draft):
    with pytest.raises(Unrecognised):
        PATCH.apply(draft)


def test_a_rewrite_stops_at_a_form_that_it_does_not_know():
    with pytest.raises(Unrecognised, match="size = 0x40"):
        Rewrite("size = 64", "size = 32", leftover="size = (?!32).*").apply(draft_of("size = 0x40"))


def test_newer_versions_and_other_archs_are_called_untested():
    assert untested({"DeepSpeed": "0.20.4+abc", "torch": "2.9.1+rocm6.3", "ROCm": "6.0"}, ["gfx942:xnack-"]) == []
    versions = {"DeepSpeed": "0.21.0", "torch": "2.10.0", "ROCm": "6.4"}
    assert untested(versions, ["gfx90a"]) == ["DeepSpeed 0.21.0", "torch 2.10.0", "ROCm 6.4", "gfx90a"]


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
