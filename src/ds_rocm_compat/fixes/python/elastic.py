"""Restores two names that DeepSpeed 0.14.0 to 0.14.3 import, and torch 2.4 dropped.

Without it: `cannot import name 'log'` or `'_get_socket_with_port'` from `import deepspeed`.
"""

from __future__ import annotations

from pathlib import Path
from types import ModuleType


def apply(module: ModuleType) -> str | None:
    """`module` is imported just before its neighbour, the one that needs them."""
    agent = Path(str(module.__file__)).with_name("elastic_agent.py")
    if not agent.is_file() or b"_get_socket_with_port" not in agent.read_bytes():
        return "this DeepSpeed does not import them"
    from torch.distributed.elastic.agent.server import api
    from torch.distributed.elastic.utils.distributed import get_socket_with_port
    from torch.distributed.elastic.utils.logging import get_logger

    names = {"log": get_logger(api.__name__), "_get_socket_with_port": get_socket_with_port}
    missing = {name: value for name, value in names.items() if not hasattr(api, name)}
    vars(api).update(missing)
    return None if missing else "this torch has them"
