"""What a prompt allocates. The rig's torch has fused attention for gfx942, and none for gfx1100."""

import pytest
from stacks import NEWEST


@pytest.mark.parametrize("gpu", ["gfx942", "gfx1100"])
@pytest.mark.parametrize("longest", [pytest.param(10000, marks=pytest.mark.full), 3000])
def test_it_grows_with_the_tokens_and_not_with_their_square(gpu, longest):
    for short, long in NEWEST.but(gpu=gpu).script("prompt_memory", 1000, longest):
        assert short < long < 1.2 * short * longest / 1000


@pytest.mark.parametrize("gpu", ["gfx942", "gfx1100"])
def test_so_it_does_on_the_fused_route(gpu):
    for short, long in NEWEST.but(gpu=gpu).script("fused_prompt_memory", 1100, 4400):
        assert short < long < 1.2 * short * 4


def test_a_fused_prompt_takes_little_more_than_the_plain_model():
    ours, plain = NEWEST.script("fused_prompt_peak")
    assert ours != plain, "the model's own code ran"
    assert ours < 1.1 * plain
