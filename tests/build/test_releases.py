"""Every fix meets every DeepSpeed release, without compiling."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from rig.registries import deepspeed_releases
from sources import unpack_deepspeed
from stacks import MAIN_OPS, NEWEST, NEWEST_DEEPSPEED, OLDEST

from ds_rocm_compat.fixes.catalog import FIXES
from ds_rocm_compat.fixes.edits import Flags, Patch, Replace, Rewrite, Shim, Translate
from ds_rocm_compat.system.stack import release_of

NEEDED = ("op_builder/", "csrc/", "deepspeed/inference/v2/", "version.txt")


def unpacked(releases, folder):
    with ThreadPoolExecutor(2) as pool:
        return list(
            pool.map(lambda each: unpack_deepspeed(each, folder, lambda name: name.startswith(NEEDED)), releases)
        )


def releases_between(oldest, newest):
    return [
        release for release in deepspeed_releases() if release_of(oldest) <= release_of(release) <= release_of(newest)
    ]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """By release, op and fix: whether it applied."""
    releases = releases_between("0.14", NEWEST_DEEPSPEED)
    return OLDEST.script("stage_releases", *unpacked(releases, tmp_path_factory.mktemp("releases")))


@pytest.mark.full
def test_releases_newer_than_we_support_are_recognised(tmp_path):
    releases = releases_between(NEWEST_DEEPSPEED, "99")
    assert sorted(OLDEST.script("stage_releases", *unpacked(releases, tmp_path))) == sorted(releases)


def test_no_edit_passes_over_a_changed_target_in_silence(tmp_path):
    trees = unpacked(["0.14.0", "0.15.0", "0.18.6", NEWEST_DEEPSPEED], tmp_path)
    report = [row for tree in trees for row in OLDEST.script("respell_edits", tree)]
    allowed = {"respelled": ("stopped",), "removed": ("stopped", "not needed")}
    assert [row for row in report if row["result"] not in allowed[row["how"]]] == []
    counts = {Rewrite: lambda edit: range(len(edit.rules())), Patch: lambda edit: range(len(list(edit.hunks())))}
    counts |= {Shim: lambda edit: dict(edit.known_parameters()), Replace: lambda edit: range(bool(edit.patterns))}
    counts |= {Translate: lambda edit: [0], Flags: lambda edit: []}
    targets = {(repr(edit), target) for fix in FIXES for edit in fix.edits for target in counts[type(edit)](edit)}
    assert targets - {(row["edit"], row["target"]) for row in report} == set()


def test_every_release_is_recognised(outcomes):
    assert {"0.14.0", NEWEST_DEEPSPEED} <= set(outcomes)
    assert all(set(MAIN_OPS) <= set(ops) for ops in outcomes.values())


@pytest.mark.parametrize(
    ("fix", "op", "first", "fixed_in"),
    [
        ("hipblas-calls", "transformer_inference", "0.14.0", "0.14.3"),
        ("bf16-rounding", "transformer_inference", "0.18.4", None),
        ("bf16-rounding", "inference_core_ops", "0.18.7", None),
        ("short-block-reduction", "transformer_inference", "0.14.0", "0.20.2"),
        ("short-block-reduction", "inference_core_ops", "0.14.0", None),
        ("half-infinities", "quantizer", "0.14.0", None),
        ("fp6-kernels", "inference_core_ops", "0.14.0", None),
        ("ragged-entry-points", "ragged_device_ops", "0.14.0", None),
        ("locked-tensor-size", "async_io", "0.14.0", "0.15.3"),
        ("async-io-errors", "async_io", "0.14.0", "0.20.2"),
        ("fp-quantizer-zeros", "fp_quantizer", "0.14.1", "0.20.2"),
        ("cpu-optimizer-dtypes", "cpu_adam", "0.14.0", "0.14.3"),
        ("adam-rollback", "cpu_adam", "0.18.0", "0.20.2"),
        ("async-io-transfers", "async_io", "0.15.0", "0.15.3"),
        ("lion-sign-mask", "cpu_lion", "0.14.0", "0.19.8"),
        ("tensor-data", "fused_lamb", "0.14.0", None),
    ],
)
def test_a_fix_applies_to_just_the_releases_with_its_fault(outcomes, fix, op, first, fixed_in):
    faulty = {each for each in outcomes if release_of(first) <= release_of(each) < release_of(fixed_in or "99")}
    assert {release for release in outcomes if outcomes[release].get(op, {}).get(fix)} == faulty


def test_no_fix_is_dead(outcomes):
    applied = {fix for ops in outcomes.values() for fixes in ops.values() for fix, applies in fixes.items() if applies}
    assert {fix.id for fix in FIXES} <= applied


@pytest.mark.full
def test_each_version_of_each_binding_compiles_with_fewer_headers(tmp_path):
    report = NEWEST.script("check_syntax", *unpacked(releases_between("0.14", NEWEST_DEEPSPEED), tmp_path))
    assert report["checked"] > 50 and report["errors"] == []
