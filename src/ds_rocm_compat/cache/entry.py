"""An entry is one file: a shared library, then its label, then a checksum of both.

The dynamic loader ignores what follows a library. So the file loads as it is, and stays
recognisable when pip installs it as a prebuilt op.
"""

from __future__ import annotations

import hashlib
import json
import struct
from dataclasses import asdict, dataclass
from pathlib import Path

_MAGIC = b"ds-rocm-compat/1"
_FOOTER = struct.Struct("<Q32s16s")  # the label's length, the SHA-256, the magic


@dataclass(frozen=True)
class Label:
    op: str
    key: str
    toolchain: str
    archs: tuple[str, ...]
    description: str  # for people

    @property
    def stem(self) -> str:
        variant = hashlib.sha256(repr((self.toolchain, self.archs)).encode()).hexdigest()
        return f"{prefix(self.op, self.key)}{variant[:12]}"


def prefix(op: str, key: str) -> str:
    """What the names of all entries with this key start with."""
    return f"{op}-{key[:20]}-"


def seal(library: bytes, label: Label) -> bytes:
    text = json.dumps(asdict(label)).encode()
    return library + text + _FOOTER.pack(len(text), hashlib.sha256(library + text).digest(), _MAGIC)


def read_label(path: Path) -> Label | None:
    """None unless the file is whole, and ours."""
    try:
        content = memoryview(path.read_bytes())
        body = content[: -_FOOTER.size]
        length, checksum, magic = _FOOTER.unpack(content[-_FOOTER.size :])
        if magic != _MAGIC or hashlib.sha256(body).digest() != checksum:
            return None
        fields = json.loads(bytes(body[-length:]))
        return Label(**{**fields, "archs": tuple(fields["archs"])})
    except (OSError, ValueError, struct.error):
        return None
