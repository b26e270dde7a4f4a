"""Model pickles of format 1 name these modules, which have moved."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

# By its old name: where a module is now, and the names in it that pickles hold. `fused` still has its own.
MOVED = {
    "engine": ("engines.inference", "_generate"),
    "injection": ("injected.injection", "_refuse_attentions _refuse_to_save"),
    "layer": ("injected.layer", "Manners _blank _with_head_offset"),
    "pickling": ("injected.pickling", "_find"),
    "sampling": ("fused.sampling", "FusedProcessors"),
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        place, names = MOVED[self.__name__.rpartition(".")[2]]
        if name not in names.split():
            raise AttributeError(name)
        return getattr(importlib.import_module(f"{__package__}.{place}"), name)


def register() -> None:
    for name in (f"{__package__}.{old}" for old in MOVED):
        sys.modules[name] = _MovedModule(name)
