"""Which GPU archs to build for."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from ..messages import CompatError

VARIABLES = ("PYTORCH_ROCM_ARCH", "GPU_ARCHS")
_ARCH = re.compile(r"gfx(?:(?:[6-9]|1\d)\d[\da-f]|(?:9|1\d)(?:-\d)?-generic)(?::sramecc[+-])?(?::xnack[+-])?")
# Not gfx1151 or the MI300A, which people choose to compute on.
_INTEGRATED = "gfx90[29c]|gfx103[3567]|gfx1103|gfx115[023]"
# From LLVM's AMDGPU usage guide.
_GENERIC = {
    "gfx9-generic": "gfx90[02469c]",
    "gfx9-4-generic": "gfx942|gfx950",
    "gfx10-1-generic": "gfx101[0-3]",
    "gfx10-3-generic": "gfx103[0-6]",
    "gfx11-generic": "gfx11[05][0-3]",
    "gfx12-generic": "gfx120[01]",
}


def parse(text: str, origin: str) -> tuple[str, ...]:
    """The archs in a list such as `gfx942:xnack-, GFX1100`, in one spelling and order."""
    archs: set[str] = set()
    for item in re.findall(r"""[^\s,;'"]+""", text.lower()):
        name, *features = item.split(":")
        arch = ":".join([name, *sorted(features)])
        if arch == "native":
            archs.update(detected())
        elif _ARCH.fullmatch(arch):
            archs.add(arch)
        else:
            raise CompatError(
                f"{origin} has {item[:40]!r}, which is not an AMD GPU arch. "
                "Use names such as gfx942 (MI300) or gfx1100 (Radeon RX 7900); `rocminfo | grep gfx` shows yours."
            )
    # clang refuses an arch both with and without features, and the plain one serves both.
    return tuple(sorted(arch for arch in archs if arch == processor(arch) or processor(arch) not in archs))


def processor(arch: str) -> str:
    return arch.split(":")[0]


def covers(built: Iterable[str], wanted: Iterable[str]) -> bool:
    """Whether code for `built` runs on all of `wanted`. Code that names no feature suits any setting."""
    offers = [arch.split(":") for arch in built]

    def runs_on(arch: str, name: str, *features: str) -> bool:
        is_member = name in _GENERIC and re.fullmatch(_GENERIC[name], processor(arch))
        return bool(is_member or name == processor(arch)) and set(features) <= set(arch.split(":"))

    return all(any(runs_on(arch, *offer) for offer in offers) for arch in wanted)


def gpus() -> list[str]:
    """The arch of each GPU that torch sees, after HIP_VISIBLE_DEVICES and HSA_OVERRIDE_GFX_VERSION."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.cuda.get_device_properties(index).gcnArchName for index in range(count)]


def usable() -> tuple[str, ...]:
    """The GPUs to build for, with their features: those that torch has kernels for, less a spare integrated one."""
    import torch

    seen = gpus()
    known = [arch for arch in seen if covers(map(processor, torch.cuda.get_arch_list()), [arch])] or seen
    # A program runs on the first GPU unless it says otherwise.
    wanted = [arch for arch in known if arch == seen[0] or not re.fullmatch(_INTEGRATED, processor(arch))]
    return tuple(sorted(set(wanted or known)))


def detected() -> tuple[str, ...]:
    return tuple(sorted(set(map(processor, usable()))))


def requested() -> tuple[str, ...]:
    return next(filter(None, (parse(os.environ.get(name, ""), name) for name in VARIABLES)), ())


def targets(ahead_of_time: bool = False) -> tuple[str, ...]:
    """Images and other projects' builds leave the variables set, so a process that has GPUs goes by those."""
    archs = (requested() or detected()) if ahead_of_time else (detected() or requested())
    if not archs:
        raise CompatError(
            "torch sees no AMD GPU, so there is no telling which to build for. "
            "Name it, for example: export PYTORCH_ROCM_ARCH=gfx942"
        )
    return archs
