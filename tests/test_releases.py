"""Every fix meets every DeepSpeed release, without compiling."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from rig.registries import deepspeed_releases
from sources import unpack_deepspeed
from stacks import MAIN_OPS, NEWEST_DEEPSPEED, OLDEST

from ds_rocm_compat.recipe.catalog import FIXES
from ds_rocm_compat.stack import numbers

NEEDED = ("op_builder/", "csrc/", "deepspeed/inference/v2/", "version.txt")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """By release, op and fix: whether it applied."""
    folder = tmp_path_factory.mktemp("releases")
    releases = [release for release in deepspeed_releases() if numbers(release) >= (0, 14)]
    with ThreadPoolExecutor(2) as pool:
        trees = list(
            pool.map(lambda release: unpack_deepspeed(release, folder, lambda name: name.startswith(NEEDED)), releases)
        )
    return OLDEST.script("stage_releases", *trees)


def test_every_release_is_recognised(outcomes):
    assert {"0.14.0", NEWEST_DEEPSPEED} <= set(outcomes)
    assert all(set(MAIN_OPS) <= set(ops) for ops in outcomes.values())


@pytest.mark.parametrize(
    ("fix", "op", "first", "mended_in"),
    [
        ("hipblas-calls", "transformer_inference", "0.14.0", "0.14.3"),
        ("bf16-rounding", "transformer_inference", "0.18.4", None),
        ("bf16-rounding", "inference_core_ops", "0.18.7", None),
        ("short-block-reduction", "transformer_inference", "0.14.0", "0.20.2"),
        ("short-block-reduction", "inference_core_ops", "0.14.0", None),
        ("half-infinities", "quantizer", "0.14.0", None),
        ("rms-norm-scale", "inference_core_ops", "0.14.0", None),
        ("fp6-refusal", "inference_core_ops", "0.14.0", None),
        ("norm-launch-bounds", "transformer_inference", "0.14.0", None),
        ("norm-launch-bounds", "inference_core_ops", "0.14.0", None),
        ("locked-tensor-size", "async_io", "0.14.0", "0.15.3"),
        ("lion-sign-mask", "cpu_lion", "0.14.0", "0.19.8"),
        ("tensor-data", "fused_lamb", "0.14.0", None),
    ],
)
def test_a_fix_applies_to_just_the_releases_with_its_fault(outcomes, fix, op, first, mended_in):
    tested = [release for release in outcomes if numbers(release) <= numbers(NEWEST_DEEPSPEED)]
    faulty = {release for release in tested if numbers(first) <= numbers(release) < numbers(mended_in or "99")}
    assert {release for release in tested if outcomes[release][op][fix]} == faulty


def test_no_fix_is_dead(outcomes):
    applied = {fix for ops in outcomes.values() for fixes in ops.values() for fix, applies in fixes.items() if applies}
    assert {fix.id for fix in FIXES if fix.edits} <= applied
