"""Reads the device code that a library holds."""

import re
import struct
import subprocess
from pathlib import Path

from stacks import NEWEST

AMDGPU = 224  # an ELF file's machine


def archs_in(library):
    """Of the code objects that a library really holds."""
    return {
        arch.decode() for arch in re.findall(rb"amdgcn-amd-amdhsa--(gfx\w+(?::\w+[+-])*)", Path(library).read_bytes())
    }


def code_objects(library):
    """Those of a library, or the one that a file is."""
    content = Path(library).read_bytes()
    if struct.unpack_from("<H", content, 18) == (AMDGPU,):
        yield content
    for bundle in re.finditer(b"__CLANG_OFFLOAD_BUNDLE__", content):
        position = bundle.end() + 8
        for _ in range(struct.unpack_from("<Q", content, bundle.end())[0]):
            offset, size, name_length = struct.unpack_from("<3Q", content, position)
            position += 24 + name_length
            if size:
                yield content[bundle.start() + offset :][:size]


def instructions(library):
    """By kernel."""
    objdump, listings = NEWEST.rocm_root / "llvm/bin/llvm-objdump", {}
    for code in code_objects(library):
        text = subprocess.run([objdump, "-d", "-C", "-"], input=code, capture_output=True, check=True).stdout.decode()
        for name, body in re.findall(r"(?m)^[0-9a-f]+ <(.*)>:\n((?:\t.*\n)+)", text):
            listings[name] = re.findall(r"(?m)^\t(\w+)", body)
    return listings


def kernel_resources(library):
    """By kernel: vector registers, and bytes of scratch memory."""
    readelf, resources = NEWEST.rocm_root / "llvm/bin/llvm-readelf", {}
    for code in code_objects(library):
        notes = subprocess.run([readelf, "--notes", "-"], input=code, capture_output=True, check=True).stdout.decode()
        for scratch, name, registers in re.findall(
            r"private_segment_fixed_size: +(\d+).*?\.symbol: +(\S+).*?\.vgpr_count: +(\d+)", notes, re.S
        ):
            resources[name] = int(registers), int(scratch)
    return resources
