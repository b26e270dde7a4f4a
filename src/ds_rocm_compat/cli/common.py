from __future__ import annotations

import re
from collections.abc import Collection

from .. import hook
from ..messages import CompatError
from ..recipe.catalog import MAIN_OPS
from ..stack import Stack, probe


class UsageError(Exception):
    pass


def chosen_ops(given: list[str], known: Collection[str]) -> list[str]:
    names = re.findall(r"[^\s,;]+", " ".join(given).lower().replace("-", "_")) or list(MAIN_OPS)
    if unknown := [name for name in names if name not in known]:
        raise UsageError(f"{unknown[0][:40]!r} is not among the ops: {', '.join(known)}")
    return list(dict.fromkeys(names))


def enabled_stack() -> Stack:
    if not hook.is_enabled():
        raise CompatError("DS_ROCM_COMPAT turns everything off. Run `unset DS_ROCM_COMPAT`.")
    return probe()
