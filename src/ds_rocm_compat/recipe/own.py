"""Our own op: the kernels of the fused route. It needs nothing of DeepSpeed's, and of torch only c10."""

from __future__ import annotations

from ..ops import FUSED
from .data import CSRC
from .op import Op, read_with_headers

_SOURCES = (
    "shims/fused_decoder/module.cpp",
    *(f"kernels/{name}.hip" for name in ("attention", "product_columns", "product_rows", "sampling", "steps")),
)


def fused_op() -> Op:
    return Op(
        name=FUSED,
        import_name=f"deepspeed.ops.transformer.inference.{FUSED}_op",
        deepspeed="",
        on_gpu=True,
        sources=_SOURCES,
        include_dirs=(),
        host_flags=(),
        device_flags=(),
        link_flags=(),
        files=read_with_headers(_SOURCES, (), CSRC.joinpath),
    )
