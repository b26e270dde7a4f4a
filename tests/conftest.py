import os
import shutil
import tempfile

import pytest
from stacks import NEWEST
from tiny_op import Tiny


def pytest_configure(config):
    # The run starts with an empty cache, so that it really builds. Set the variable to reuse one.
    if "DS_ROCM_COMPAT_CACHE" not in os.environ:
        os.environ["DS_ROCM_COMPAT_CACHE"] = folder = tempfile.mkdtemp(prefix="ds-rocm-compat-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder))
    for name in ("PYTORCH_ROCM_ARCH", "GPU_ARCHS", "ROCM_PATH", "ROCM_HOME", "HIP_VISIBLE_DEVICES", "DS_ROCM_COMPAT"):
        os.environ.pop(name, None)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture
def private(tmp_path):
    """The newest stack in an environment that a test may change."""
    return NEWEST.but(venv=str(tmp_path / "venv"))


@pytest.fixture
def tiny(tmp_path):
    return Tiny(tmp_path)
