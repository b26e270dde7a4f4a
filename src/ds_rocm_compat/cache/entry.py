"""An entry is one file: a shared library, then its label, then a checksum of both.

The dynamic loader ignores what follows a library. So the file loads as it is, and stays
recognisable when pip installs it as a prebuilt op.
"""

from __future__ import annotations

import hashlib
import json
import os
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
    """None unless the file can be read, and is whole, and ours."""
    try:
        return label_in(path.read_bytes())
    except OSError:
        return None


def label_in(content: bytes) -> Label | None:
    try:
        body = memoryview(content)[: -_FOOTER.size]
        length, checksum, magic = _FOOTER.unpack(content[-_FOOTER.size :])
        if magic != _MAGIC or hashlib.sha256(body).digest() != checksum:
            return None
        fields = json.loads(bytes(body[-length:]))
        return Label(**{**fields, "archs": tuple(fields["archs"])})
    except (ValueError, struct.error):
        return None


def read_unnoticed(path: Path) -> bytes:
    """Without counting as a use, which only the file's owner may ask for."""
    flags = os.O_RDONLY | (os.O_NOATIME if path.stat().st_uid == os.geteuid() else 0)
    with open(os.open(path, flags), "rb") as file:
        return file.read()
