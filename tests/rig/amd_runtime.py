"""Runs Python on Debian's build of AMD's HIP and ROCr, with witness/ in place of the driver and of one GPU."""

from __future__ import annotations

import os
from pathlib import Path

from .registries import debian_files
from .rocm import LIBC
from .store import RIG, call, digest, made, replace_file

RUNTIME = ("experimental", "libamdhip64-7", "libhsa-runtime64-1", "libamd-comgr3")
NEEDS = """sid libllvm22 libclang-common-22-dev libedit2 libffi8 libxml2-16 libz3-4 libzstd1 zlib1g libelf1t64 libdrm2
    libdrm-amdgpu1 libnuma1 libtinfo6 libbsd0 libmd0""".split()
WITNESS = RIG / "witness/witness.cpp"


def prefix_and_variables(arch: str) -> tuple[list[str | Path], dict[str, str | Path]]:
    """The words to put before a program, and its settings. A child process of it is on the CPU runtime alone."""
    runtime, needs, libc = (debian_files(*packages) for packages in (RUNTIME, NEEDS, LIBC))
    folders = [root / "lib/x86_64-linux-gnu" for root in (runtime, needs, libc)]
    build = ("g++", "-std=c++20", "-O2", "-shared", "-fPIC", "-pthread", WITNESS, "-o", "witness.so")
    witness = made("witness", lambda folder: call(*build, cwd=folder), digest(WITNESS)) / "witness.so"
    loader = [folders[-1] / "ld-linux-x86-64.so.2", "--library-path", os.pathsep.join(map(str, folders))]
    return [*loader, "--preload", f"{witness} {folders[-1] / 'libstdc++.so.6'}"], {
        "HSA_MODEL_LIB": witness,
        "HSA_MODEL_TOPOLOGY": made(f"topology-{arch}", lambda folder: _describe(arch, folder), digest(Path(__file__))),
        "LLVM_PATH": needs / "lib/llvm-22",  # HIP compiles its own copy kernels as it starts
        **{"HSA_ENABLE_SDMA": "0", "HSA_DISABLE_IMAGE": "1", "HSA_ENABLE_INTERRUPT": "0"},
    }


def _describe(arch: str, folder: Path) -> None:
    """A CPU and one GPU, as the driver lists them in /sys/class/kfd."""

    def write(path: str, **values: int) -> None:
        replace_file(folder / path, "".join(f"{name} {value}\n" for name, value in values.items()))

    is_cdna, first_simd = arch.startswith("gfx9"), 2**31
    cpu = dict(cpu_cores_count=os.cpu_count() or 1, simd_count=0, cpu_core_id_base=0)
    gpu = {
        **(
            dict(simd_count=304 * 4, simd_per_cu=4, max_waves_per_simd=8, wave_front_size=64, array_count=32)
            if is_cdna
            else dict(simd_count=96 * 2, simd_per_cu=2, max_waves_per_simd=16, wave_front_size=32, array_count=12)
        ),
        **(
            dict(simd_arrays_per_engine=1, cu_per_simd_array=10, num_xcc=8, device_id=0x74A1)
            if is_cdna
            else dict(simd_arrays_per_engine=2, cu_per_simd_array=8, num_xcc=1, device_id=0x744C)
        ),
        "gfx_target_version": int(arch[3:-2]) * 10000 + int(arch[-2], 16) * 100 + int(arch[-1], 16),
        "capability": 0x2000 | 0x4000000 * is_cdna,  # the kind of doorbell, and SRAM ECC
        **dict(
            cpu_cores_count=0, simd_id_base=first_simd, lds_size_in_kb=64, max_slots_scratch_cu=32, vendor_id=0x1002
        ),
        **dict(drm_render_minor=128, location_id=768, fw_version=500, max_engine_clk_fcompute=2000, num_cp_queues=8),
    }
    replace_file(folder / "generation_id", "1\n")
    write("system_properties", platform_oem=0, platform_id=0, platform_rev=0)
    for node, properties in enumerate([cpu, gpu]):
        replace_file(folder / f"nodes/{node}/gpu_id", f"{2 * node}\n")
        counts = dict(mem_banks_count=1, caches_count=2 * node, io_links_count=1, p2p_links_count=0)
        write(f"nodes/{node}/properties", **counts, **properties)
        memory = dict(heap_type=node, size_in_bytes=4 << 30, flags=0, width=64, mem_clk_max=1000)
        write(f"nodes/{node}/mem_banks/0/properties", **memory)
        write(f"nodes/{node}/io_links/0/properties", type=2, node_from=node, node_to=1 - node, weight=20, flags=1)
    for index, kilobytes in enumerate((32, 4096)):
        cache = dict(processor_id_low=first_simd, level=index + 1, size=kilobytes, cache_line_size=128, type=9)
        write(f"nodes/1/caches/{index}/properties", **cache)
