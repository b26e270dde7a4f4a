"""The Python half of the rig's "cuda" device. The rig's torch imports it last, as `torch.rig_gpu`."""

from __future__ import annotations

import contextlib
import ctypes
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

_runtime = ctypes.CDLL("libamdhip64.so")  # torch.version has loaded it
_runtime.rig_gpu_arch.restype = _runtime.rig_take_fault.restype = ctypes.c_char_p
_runtime.rig_launch_count.restype = ctypes.c_long
_allocator = ctypes.CDLL(str(Path(__file__).parent / "lib/libtorch_hip.so"))
_allocator.rig_bytes_in_use.restype = _allocator.rig_most_bytes_in_use.restype = ctypes.c_int64
_MEMORY = 4 << 30
# As in the official wheels, which have had integrated GPUs only since they took their ROCm from pip.
_WHEEL_ARCHS = "gfx900 gfx906 gfx908 gfx90a gfx942 gfx1030 gfx1100"
_WHEEL_ARCHS += " gfx1036 gfx1103 gfx1150 gfx1151" if torch.version.rocm else ""


def launch_count() -> int:
    """How many HIP kernels have run. Torch's own operators are not among them."""
    return _runtime.rig_launch_count()


def _lazy_init() -> None:
    if not _runtime.rig_gpu_count():
        raise RuntimeError("No HIP GPUs are available")
    torch.cuda._initialized = True


def current_device() -> int:
    _lazy_init()
    index = ctypes.c_int()
    _runtime.hipGetDevice(ctypes.byref(index))
    return index.value


def _index(device: Any) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def set_device(device: Any) -> None:
    _lazy_init()
    if _runtime.hipSetDevice(_index(device)):
        raise RuntimeError("HIP error: invalid device ordinal")


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    previous = current_device()
    set_device(index)
    return previous


def synchronize(device: Any = None) -> None:
    _lazy_init()
    if fault := _runtime.rig_take_fault():
        raise RuntimeError(f"GPU fault: {fault.decode()}")


def get_device_properties(device: Any = None) -> SimpleNamespace:
    _lazy_init()
    if not 0 <= _index(device) < _runtime.rig_gpu_count():
        raise AssertionError("Invalid device id")
    arch = _runtime.rig_gpu_arch(_index(device)).decode()
    number = arch.split(":")[0][3:]
    return SimpleNamespace(
        name="CPU runtime (no GPU)",
        gcnArchName=arch,
        major=int(number[:-2]),
        minor=int(number[-2], 16),
        warp_size=64 if len(number) == 3 else 32,
        total_memory=_MEMORY,
        multi_processor_count=1,
        is_integrated=0,
        memory_clock_rate=1_000_000,
        memory_bus_width=64,
    )


def _synchronous(name: str) -> type:
    """A stream or event class. Every launch is synchronous, so there is nothing to wait for."""
    # Dynamo insists on these base classes: abstract ones up to torch 2.5, and torch's own since.
    base = getattr(torch._streambase, f"_{name}Base") if torch.__version__ < "2.6" else getattr(torch, name)
    identity = {"stream_id": 0, "device_index": 0, "device_type": 1} if base is torch.Stream else {}
    methods = dict.fromkeys(
        ("synchronize", "wait", "wait_event", "wait_stream", "record_event"), lambda *_: synchronize()
    )
    return type(
        name,
        (base,),
        {
            **methods,
            "__new__": lambda cls, *args, **kwargs: base.__new__(cls, **identity),
            "__init__": _nothing,
            "__eq__": lambda self, other: True,
            "__hash__": lambda self: 0,
            "cuda_stream": 0,
            "query": lambda self: True,
            "record": lambda self, stream=None: setattr(self, "time", time.perf_counter()),
            "elapsed_time": lambda self, end: (end.time - self.time) * 1000,
        },
    )


@contextlib.contextmanager
def stream(_: Any) -> Iterator[None]:
    yield


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


Stream, Event = _synchronous("Stream"), _synchronous("Event")
vars(torch.cuda).update(
    {thing.__name__: thing for thing in (_lazy_init, current_device, set_device, _exchange_device, synchronize)},
    get_device_properties=get_device_properties,
    Stream=Stream,
    Event=Event,
    stream=stream,
    current_stream=Stream,
    default_stream=Stream,
    _maybe_exchange_device=lambda index: _exchange_device(index),
    _is_compiled=lambda: True,
    is_available=lambda: _runtime.rig_gpu_count() > 0,
    device_count=lambda: _runtime.rig_gpu_count(),
    get_arch_list=lambda: _WHEEL_ARCHS.split() if _runtime.rig_gpu_count() else [],
    is_current_stream_capturing=lambda: False,
    mem_get_info=lambda device=None: (_MEMORY, _MEMORY),
    # Random numbers come from the CPU's generator.
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    # Dynamo wants a function of its own for each.
    **{name: lambda *args, **kwargs: None for name in ("manual_seed", "manual_seed_all", "empty_cache", "set_stream")},
)
vars(torch.cuda.nvtx).update(range_push=_nothing, range_pop=_nothing, mark=_nothing)


def _memory_stats(device: Any) -> dict[str, Any]:
    figures = {"all": {"current": _allocator.rig_bytes_in_use(), "peak": _allocator.rig_most_bytes_in_use()}}
    return {"allocated_bytes": figures, "reserved_bytes": figures, "num_alloc_retries": 0}


torch._C._cuda_memoryStats = _memory_stats
torch._C._cuda_resetPeakMemoryStats = lambda device: _allocator.rig_reset_most_bytes()
torch._C._cuda_getArchFlags = lambda: _WHEEL_ARCHS
torch._C._cuda_getCurrentRawStream = lambda device: 0
torch._C._cuda_getCurrentBlasHandle = lambda: 1  # the stand-in for hipBLAS takes any but null


def _depthwise(x: Any, weight: Any, kernel_size: Any, bias: Any, *geometry: Any) -> Any:
    """torch sends it to a kernel that only a GPU build has."""
    on_host = (None if tensor is None else tensor.cpu() for tensor in (x, weight, bias))
    return torch.conv2d(*on_host, *geometry, x.shape[1]).to(x.device)


def _histogram(x: Any, *bins_and_range: Any) -> Any:
    """Only a GPU's takes integers."""
    return torch.histc(x.cpu().double(), *bins_and_range).to(x.device, x.dtype)


_operators = torch.library.Library("aten", "IMPL")
_operators.impl("_conv_depthwise2d", _depthwise, "CUDA")
_operators.impl("histc", _histogram, "AutogradCUDA")


def _new_storage(cls: type, *args: Any, **kwargs: Any) -> Any:
    """Only a GPU build can make one directly; `deepcopy` and `torch.load` do."""
    if torch.device(kwargs.get("device") or "cpu").type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    return torch.empty(args or 0, dtype=torch.uint8, device=kwargs["device"]).untyped_storage()


torch.UntypedStorage.__new__ = staticmethod(_new_storage)
