"""The op's structs as ctypes classes, and its constants. csrc/decoder/abi.h describes them."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from ...messages import CompatError

TYPE_NAMES = {torch.float32: "Float32", torch.float16: "Float16", torch.bfloat16: "BFloat16"}


@functools.cache
def abi_of(kernels: ModuleType) -> SimpleNamespace:
    """It has each struct by its name, `constants` by theirs, and `types` by torch's dtype."""
    structs, constants = kernels.describe_abi()
    classes: dict[str, Any] = {}
    for name, type_id, size, fields in structs:
        members = []
        for field, field_type, length, _ in fields:
            member = classes.get(field_type) or getattr(ctypes, field_type)
            members.append((field, member * length if length else member))
        # With no slots, a misspelt field raises.
        classes[type_id] = made = type(name, (ctypes.Structure,), {"_fields_": members, "__slots__": ()})
        if ctypes.sizeof(made) != size or any(getattr(made, field).offset != offset for field, *_, offset in fields):
            raise CompatError(f"Python and C++ lay out the struct {name} differently. Please report this.")
    named = dict(constants)
    types = {dtype: named[f"Type::{name}"] for dtype, name in TYPE_NAMES.items()}
    return SimpleNamespace(**{made.__name__: made for made in classes.values()}, constants=named, types=types)


def launch_on(device: torch.device, function: Callable[..., None], *arguments: object) -> None:
    if torch.cuda.current_device() == device.index:  # a context costs as much as several launches
        function(*arguments)
        return
    with torch.cuda.device(device.index):
        function(*arguments)


def stream_of(device: torch.device) -> int:
    return int(torch._C._cuda_getCurrentRawStream(device.index))
