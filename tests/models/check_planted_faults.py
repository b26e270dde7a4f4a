"""The self-check, on kernels in which test_fused.py has planted faults. PLANTED_FAULT turns one on."""

import pytest
import torch
from tiny_models import decode, fused_steps, pair, tokens

# The fault, a batch and a context that reach it, and the part that the message names.
FAULTS = {
    "one layer's attention is zero": (1, 1, 6, "attention of layer 1"),
    "a GEMV loses its last 8 inputs": (2, 1, 6, "MLP of layer 0"),
    "the same for four rows": (2, 3, 6, "MLP of layer 0"),
    "plain attention loses a key": (4, 1, 40, "attention of layer 0"),
    "grouped attention does": (5, 33, 40, "attention of layer 0"),
    "split attention does": (6, 1, 330, "attention of layer 0"),
    "grouped and split attention does": (7, 7, 330, "attention of layer 0"),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("fault", "batch", "context", "part"), FAULTS.values(), ids=FAULTS)
def test_it_is_caught(fault, batch, context, part, dtype, monkeypatch, capfd):
    sizes = {"num_attention_heads": 8, "head_dim": 128, "intermediate_size": 4096}
    fast = pair("llama", dtype, **sizes)[1]
    monkeypatch.setenv("PLANTED_FAULT", str(fault * (fault > 4)))
    with fused_steps(exactly=1):  # the variants that came before do not vouch for this one
        decode(fast, tokens(1 + (fault > 4 and batch > 1), 7))
    assert "own code" not in capfd.readouterr().err
    monkeypatch.setenv("PLANTED_FAULT", str(fault))
    fast = fast if fault > 4 else pair("llama", dtype, **sizes)[1]
    with fused_steps(exactly=0):
        decode(fast, tokens(batch, context + 2), prompt=context)
    assert f"runs its own code, because the kernels computed the {part} wrongly" in capfd.readouterr().err
