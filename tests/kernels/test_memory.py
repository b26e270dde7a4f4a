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


@pytest.mark.full
def test_a_tensor_beyond_32_bits_is_stepped_only_with_its_fix(tmp_path):
    """One tensor is both the gradient and the moment, to fit in memory."""
    code = """
        import torch, deepspeed
        x, flag = torch.ones(2**31 + 8, dtype=torch.float16, device="cuda"), torch.zeros(1, dtype=torch.int32).cuda()
        weight = torch.ones_like(x)
        lion = deepspeed.ops.op_builder.FusedLionBuilder().load().multi_tensor_lion
        lion(65536, flag, [[x], [weight], [x]], 0.5, 0.9, 0.99, 1, 0.0)
        print("stepped", weight[:: 2**27].tolist() == [0.5] * 17)
    """
    assert "stepped True" in NEWEST.python(code).stdout
    NEWEST.build_without("optimizer-sizes", "fused_lion", tmp_path)
    assert "stepped False" in NEWEST.python(code, DS_ROCM_COMPAT_CACHE=tmp_path).stdout
