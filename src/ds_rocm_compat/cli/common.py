from __future__ import annotations

import importlib.metadata
import re
import sys
from collections.abc import Collection
from typing import Any

from .. import hook
from ..messages import CompatError
from ..ops import DEFAULT_OPS
from ..system.stack import Stack, probe


class UsageError(Exception):
    pass


def chosen_ops(given: list[str], known: Collection[str]) -> list[str]:
    names = re.findall(r"[^\s,;]+", " ".join(given).lower().replace("-", "_"))
    names = names or [name for name in DEFAULT_OPS if name in known]
    if unknown := [name for name in names if name not in known]:
        raise UsageError(f"{unknown[0][:40]!r} is not among the ops: {', '.join(known)}")
    return list(dict.fromkeys(names))


def enabled_stack() -> Stack:
    if not hook.is_enabled():
        raise CompatError("DS_ROCM_COMPAT turns everything off. Run `unset DS_ROCM_COMPAT`.")
    return probe()


def require_gpu(purpose: str) -> None:
    try:
        import torch
    except ImportError:
        raise CompatError("torch is not installed. Run `ds-rocm-compat doctor`.") from None
    if not torch.cuda.is_available():
        raise CompatError(f"torch sees no GPU to {purpose}. Run `ds-rocm-compat doctor`.")


def machine() -> dict[str, Any]:
    """What a report from a user's GPU needs to say."""
    torch = sys.modules["torch"]
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return {
        "gpu": gpu.name,
        "arch": getattr(gpu, "gcnArchName", ""),
        "torch": str(torch.__version__),
        "hip": torch.version.hip,
        "deepspeed": sys.modules["deepspeed"].__version__,
        "transformers": version_of("transformers"),
        "ds_rocm_compat": version_of("ds-rocm-compat") if hook.is_armed() else "off",
    }


def version_of(name: str) -> str:
    return next((found.version for found in importlib.metadata.distributions(name=name)), "not installed")
