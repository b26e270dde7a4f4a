"""ZeRO with its weights and its optimizer's state in files."""

import pytest
import torch
from check_training import ADAM, engine_for, train_both
from tiny_models import assert_close, model, tokens


@pytest.mark.usefixtures("pinned_memory_and_streams")
def test_zero_steps_as_torch_does(tmp_path):
    # DeepSpeed keeps tensors under 1 MB in memory. These are larger, and not whole sectors.
    plain, ids = model("llama", intermediate_size=4101), tokens(2, 8)
    engine = engine_for(plain, 3, {"device": "nvme", "nvme_path": str(tmp_path), "buffer_count": 12})
    train_both(engine, plain, torch.optim.AdamW(plain.parameters(), **ADAM), 3)
    assert any(path.is_file() and path.stat().st_size for path in tmp_path.rglob("*"))
    assert_close(engine(ids.cuda())[0], plain(ids)[0])
