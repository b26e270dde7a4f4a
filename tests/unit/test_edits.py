"""An edit applies exactly, sees that it is not needed, or stops the build."""

import pytest

from ds_rocm_compat.build import plan
from ds_rocm_compat.fixes.edits import Draft, Patch, Rewrite, Unrecognised
from ds_rocm_compat.sources import Op

FAULT = "    const int running_warps = total_threads / hw_warp_size;\n"
HEADER = "csrc/includes/reduction_utils.h"
PATCH = Patch("short-block-reduction")


def outcome_of(edit, draft):
    (outcome,) = edit.apply(draft)
    return outcome


def draft_of(text, path=HEADER):
    return Draft(None, {path: f"// header\n{text}"}, [])


def test_a_hunk_is_found_wherever_it_has_moved_and_applies_once():
    draft = draft_of("\n" * 5000 + FAULT)
    assert outcome_of(PATCH, draft).applies
    assert FAULT not in draft.files[HEADER]
    assert not outcome_of(PATCH, draft).applies


def test_upstreams_own_fix_is_seen():
    assert outcome_of(PATCH, draft_of("_warp_active_lanes<T>(data);\n")) == (False, "upstream has fixed it")


@pytest.mark.parametrize(
    "draft", [draft_of(FAULT * 2), draft_of(FAULT.replace("int", "long")), draft_of(FAULT, "csrc/moved.h")]
)
def test_a_patch_never_applies_loosely(draft):
    with pytest.raises(Unrecognised):
        outcome_of(PATCH, draft)


def test_a_rewrite_stops_at_a_form_that_it_does_not_know():
    with pytest.raises(Unrecognised, match="hw_warp_size="):
        outcome_of(Rewrite("warp-32"), draft_of("constexpr int hw_warp_size = 0x40;"))


def test_a_fix_is_not_applied_without_one_that_it_requires(monkeypatch):
    monkeypatch.setattr(plan, "FIXES", [fix for fix in plan.FIXES[::-1] if fix.id.endswith("-link")])
    with pytest.raises(AssertionError, match="hiprand-link must come after hipblas-link"):
        plan.make_plan(None, Op("transformer", "", "0.20.4", True, (), {}))
