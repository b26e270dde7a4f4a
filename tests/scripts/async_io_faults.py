"""async_io_faults.py CASE...: reports what async_io does with files that do not fit, and what it leaves behind."""

import json
import os
import resource
import sys
import tempfile

import psutil
import torch
from deepspeed.ops.op_builder import AsyncIOBuilder

SETTINGS = 4096, 4, False, True
module = AsyncIOBuilder().load()
handle, data = module.aio_handle(*SETTINGS, 2), torch.ones(4096)
offset = [0] if "file_offset" in handle.sync_pwrite.__doc__ else []
READS = [
    lambda path: module.aio_read(data, path, *SETTINGS, False),
    lambda path: handle.read(data, path, False, *offset),
    lambda path: handle.sync_pread(data, path, *offset),
]
WRITES = [
    lambda path: module.aio_write(data, path, *SETTINGS, False),
    lambda path: handle.write(data, path, False, *offset),
]


def raises(call, *arguments):
    try:
        call(*arguments)
    except RuntimeError:
        return True
    return False


def missing_file(path):
    return all(raises(call, f"{path}/inside") for call in READS + WRITES)


def short_file(path):
    handle.sync_pwrite(data[:1024], path, *offset)
    before = psutil.Process().num_fds()
    return all(raises(call, path) for call in READS) and psutil.Process().num_fds() == before


def full_disk(path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        return all(raises(call, path) for call in WRITES)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def misuse(path):
    return raises(handle.wait) and raises(handle.sync_pwrite, torch.ones(3, dtype=torch.uint8), path, *offset)


def closes_files(path):
    before = psutil.Process().num_fds()
    for _ in range(5):
        handle.sync_pwrite(data, path, *offset), handle.sync_pread(data, path, *offset)
    return psutil.Process().num_fds() == before


def frees_memory(path):
    before = psutil.Process().memory_info().rss
    for _ in range(64):
        handle.free_cpu_locked_tensor(handle.new_cpu_locked_tensor(1 << 18, data).fill_(1))
    return psutil.Process().memory_info().rss - before < 16 << 20


def reads_into_any_tensor(path):
    handle.sync_pwrite(data, path, *offset), handle.sync_pread(read := torch.zeros(4096), path, *offset)
    return read.equal(data)


with tempfile.TemporaryDirectory(dir=".") as folder:
    print(json.dumps({name: globals()[name](os.path.join(folder, name)) for name in sys.argv[1:]}))
