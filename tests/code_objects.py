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


def _listings(library):
    """By kernel's symbol: each instruction, with its offset in the kernel, and the one that it may jump to."""
    objdump, listings = NEWEST.rocm_root / "llvm/bin/llvm-objdump", {}
    for code in code_objects(library):
        text = subprocess.run([objdump, "-d", "-"], input=code, capture_output=True, check=True).stdout.decode()
        for start, name, body in re.findall(r"(?m)^([0-9a-f]+) <(.*)>:\n((?:\t.*\n)+)", text):
            lines = re.findall(r"(?m)^\t(\w+).*// (\w+):[^<\n]*(?:<.*\+(0x\w+)>)?", body)
            listings[name] = [(word, int(at, 16) - int(start, 16), int(to or "-1", 16)) for word, at, to in lines]
    return listings


def _demangled(symbol):
    return subprocess.run(["c++filt", symbol], capture_output=True, text=True, check=True).stdout.strip()


def instructions(library):
    """By kernel."""
    return {_demangled(name): [line[0] for line in lines] for name, lines in _listings(library).items()}


def _main_loop(lines):
    """The instructions of the shortest loop that has the most multiply-adds."""
    loops = [[word for word, at, _ in lines if target <= at <= end] for _, end, target in lines if 0 <= target <= end]
    return max(loops, key=lambda loop: (sum("fma" in word or "dot4" in word for word in loop), -len(loop)))


def gemv_costs(library):
    """By layout, type and batch: the main loop's vector instructions for 16 bytes of weights, and the registers."""
    costs, resources = {}, kernel_resources(library)
    for symbol, lines in _listings(library).items():
        name = _demangled(symbol)
        if found := re.search(
            r"product_(rows|columns)<float, .*?(float|B?Float16), [48](?:, true, true>)?, ([14])", name
        ):
            layout, weights, batch = found.groups()
            loads = 4 if (layout, batch) == ("rows", "1") else 8  # in a round of the loop
        elif found := re.search(r"product_rows<.*IntegerRow<([48]), .*BFloat16>, ([14])>", name):
            layout, weights, batch, loads = "rows", f"int{found[1]}", found[2], 4
        else:
            continue
        count = sum(word.startswith("v_") for word in _main_loop(lines)) / loads
        costs[layout, weights, int(batch)] = count, resources[f"{symbol}.kd"][0]
    return costs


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
