"""What must be equal for a binary to serve. The compiler and the archs are recorded beside it."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from ..fixes.catalog import FIXES
from ..sources import CSRC, FALLBACK_HEADERS, OURS, Op, read_with_headers
from ..system.stack import Stack

_PACKAGE = Path(__file__).parent.parent


def key_of(stack: Stack, op: Op) -> str:
    """Holds no path and needs no compiler, so that entries travel to machines that have neither."""
    flags = (op.host_flags, op.device_flags, op.link_flags)
    cpu = cpu_features() if any(flag.endswith("=native") for group in flags for flag in group) else ""
    torch = (stack.torch, stack.torch_commit, stack.torch_hip, stack.abi_flags, stack.python_abi)
    total = hashlib.sha256(repr((op.name, op.import_name, op.sources, op.include_dirs, flags, torch, cpu)).encode())
    edits = "\n".join(edit.text() for fix in FIXES if fix.concerns(op) for edit in fix.edits)
    ours = read_with_headers(re.findall(rf"\b{OURS}([\w/]+\.\w+)", edits), (), CSRC.joinpath)
    if op.on_gpu:
        ours |= {path.name: path.read_text(encoding="utf-8") for path in (CSRC / FALLBACK_HEADERS).rglob("*.h")}
    recipe = [*(_PACKAGE / "build").rglob("*.py"), _PACKAGE / "fixes/edits.py"]
    code = {str(path.relative_to(_PACKAGE)): path.read_text(encoding="utf-8") for path in recipe}
    for files in (op.files, ours, code, {"": edits}):
        for name, text in sorted(files.items()):
            total.update(f"{name}\0{len(text)}\0{text}".encode())
    return total.hexdigest()


def cpu_features() -> str:
    first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    return " ".join(re.findall(r"(?m)^(?:vendor_id|cpu family|model|flags|Features|CPU part)\s*:(.*)", first_core))
