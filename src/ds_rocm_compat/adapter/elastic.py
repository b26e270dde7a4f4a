"""Lets DeepSpeed 0.14.0 to 0.14.3 be imported with torch 2.4 and later, which dropped two names that they import."""

from __future__ import annotations

from pathlib import Path
from types import ModuleType


def mend(module: ModuleType) -> None:
    """`module` is imported just before its neighbour, the one that needs them."""
    agent = Path(str(module.__file__)).with_name("elastic_agent.py")
    if not agent.is_file() or b"_get_socket_with_port" not in agent.read_bytes():
        return
    from torch.distributed.elastic.agent.server import api
    from torch.distributed.elastic.utils.distributed import get_socket_with_port
    from torch.distributed.elastic.utils.logging import get_logger

    vars(api).setdefault("log", get_logger(api.__name__))
    vars(api).setdefault("_get_socket_with_port", get_socket_with_port)
