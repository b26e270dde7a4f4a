"""A pytest plugin for the checks that run inside a stack."""

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
