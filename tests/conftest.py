import os

import pytest
import stacks
from rig import store
from stacks import NEWEST
from tiny_op import Tiny


def pytest_configure(config):
    # An op's key covers all that it is built from, so a change still builds it anew.
    os.environ.setdefault("DS_ROCM_COMPAT_CACHE", str(store.ROOT / "ops"))
    for name in ("PYTORCH_ROCM_ARCH", "GPU_ARCHS", "ROCM_PATH", "ROCM_HOME", "HIP_VISIBLE_DEVICES", "DS_ROCM_COMPAT"):
        os.environ.pop(name, None)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def inner_checks_by_name(subtests, monkeypatch):
    monkeypatch.setattr(stacks, "subtests", subtests)


@pytest.fixture
def private(tmp_path):
    """The newest stack in an environment that a test may change."""
    return NEWEST.but(venv=str(tmp_path / "venv"))


@pytest.fixture
def tiny(tmp_path):
    return Tiny(tmp_path)
