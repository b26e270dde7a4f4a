"""A ROCm torch with no GPU, in the builds that ask Triton for one while importing inductor."""

from pathlib import Path

import pytest
from rig.registries import wheel_files
from stacks import CLUSTER, linked_copy

NO_GPU = CLUSTER.but(gpu="none")
COMPILE = """
    import torch, deepspeed
    print("result", torch.compile(lambda x: x.sin() + 1)(torch.zeros(2)).tolist())
"""


@pytest.fixture(scope="module")
def triton():
    return wheel_files("triton==3.2.0", "")


@pytest.fixture(scope="module")
def nightly(triton, tmp_path_factory):
    """A PYTHONPATH with the real Triton, and torch as its nightlies of November 2024 had it."""
    installed = Path(NO_GPU.python("import torch; print(torch.__path__[0])").stdout.strip())
    faulty = ("_inductor/kernel/mm_common.py", "_inductor/kernel/conv.py")
    torch = linked_copy(
        installed, tmp_path_factory.mktemp("nightly") / "torch", *faulty, "_inductor/kernel/__pycache__"
    )
    for name in faulty:
        text = (installed / name).read_text()
        assert "if torch.version.hip and torch.cuda.is_available():" in text
        (torch / name).write_text(
            text.replace("if torch.version.hip and torch.cuda.is_available():", "if torch.version.hip:")
        )
    return f"{torch.parent}:{triton}"


def test_stock_fails(nightly):
    said = NO_GPU.but(stock=True).python(COMPILE, status=1, PYTHONPATH=nightly).stderr
    assert "get_backend_options" in said and "No HIP GPUs are available" in said


def test_we_fail_without_the_fix(nightly):
    without = 'import ds_rocm_compat.hook as hook; del hook.WATCHED["torch._inductor.runtime.triton_helpers"]'
    said = NO_GPU.python(f"\n    {without}{COMPILE}", status=1, PYTHONPATH=nightly).stderr
    assert "get_backend_options" in said and "No HIP GPUs are available" in said


def test_deepspeed_imports_and_torch_compiles(nightly):
    assert "result [1.0, 1.0]" in NO_GPU.python(COMPILE, PYTHONPATH=nightly).stdout


def test_the_guard_passes_results_and_errors_on_where_there_is_a_gpu():
    code = """
        import types, pytest
        from ds_rocm_compat.fixes.python.inductor import apply
        def fail(): raise RuntimeError("a real fault")
        working, failing = (types.SimpleNamespace(get_backend_options=f) for f in (lambda: {"num_stages": 5}, fail))
        apply(working), apply(failing)
        with pytest.raises(RuntimeError, match="a real fault"):
            failing.get_backend_options()
        print(working.get_backend_options())
    """
    assert CLUSTER.python(code).stdout == "{'num_stages': 5}\n"


def test_the_guard_is_never_reached_where_torch_is_right(triton):
    code = """
        import torch._inductor.lowering
        from torch._inductor.utils import get_backend_num_stages
        print(get_backend_num_stages.cache_info().misses)
    """
    assert NO_GPU.python(code, PYTHONPATH=triton).stdout == "0\n"
