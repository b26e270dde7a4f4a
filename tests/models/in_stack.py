"""A pytest plugin for the checks that run inside a stack."""

import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def no_handler_of_an_earlier_check(monkeypatch):
    """The Hub's kernels set one up, which would write to that check's stderr."""
    monkeypatch.setattr(logging.root, "handlers", [])


@pytest.fixture
def pinned_memory_and_streams(monkeypatch):
    """Stand-ins for what ZeRO uses and the rig's torch lacks. It swaps a tensor by whether that is pinned."""
    pinned = {}

    def pin(tensor):
        tensor = tensor.clone()
        return pinned.setdefault(tensor.untyped_storage().data_ptr(), tensor)

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: tensor.untyped_storage().data_ptr() in pinned)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
