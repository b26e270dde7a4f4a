"""From an op to its module: look in the cache, else plan, stage, compile and publish."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

from ..cache import folders, store
from ..cache.entry import Label, read_label
from ..cache.key import key_of
from ..cache.local import local_copy
from ..messages import CompatError, say
from ..sources import Op
from ..system.archs import covers, gpus
from ..system.capacity import job_count
from ..system.stack import probe, untested
from ..system.toolchain import Toolchain


@dataclass(frozen=True)
class Request:
    """An op, for these archs. What identifies its library is worked out once."""

    op: Op
    archs: tuple[str, ...]
    gpus: tuple[str, ...] = ()  # if known, any library that runs on these serves
    slots: threading.Semaphore | None = None  # for compilers, if other builds run beside this one

    @functools.cached_property
    def key(self) -> str:
        return key_of(probe(), self.op)

    @functools.cached_property
    def toolchain(self) -> Toolchain:
        return Toolchain.find(probe().torch_hip, self.op.on_gpu)

    @property
    def must_run_on(self) -> tuple[str, ...]:
        return self.gpus or self.archs

    def cached(self, among: list[folders.Folder] | None = None) -> Path | None:
        try:
            identity: str | None = self.toolchain.identity
        except CompatError:
            identity = None
        return store.find(self.op.name, self.key, self.must_run_on, identity, among)

    def obtain(self) -> Path:
        """The library, built now if need be."""
        return self.cached() or self._build_once()

    def fill_cache(self) -> Path:
        """As `obtain`, but where the user has named folders, the library ends up in one of them."""
        from ..cache import locks

        if not (named := folders.named()):
            return self.obtain()
        if path := self.cached(named):
            return path
        elsewhere, folder = self.cached(), folders.first_writable(named)
        if not elsewhere:
            return self._build_once()
        with locks.stage_folder(folder) as stage:
            return store.copy_entry(elsewhere, stage, folder)

    def load(self) -> ModuleType:
        path = self.obtain()
        try:
            return import_library(self.op.name, path)
        except (ImportError, FileNotFoundError) as error:
            if not path.exists():  # `cache clear` came in between
                return self.load()
            raise CompatError(
                f"{self.op.name} is built, but does not load: {error}. Run `ds-rocm-compat doctor`."
            ) from error

    def _build_once(self) -> Path:
        from ..cache import locks

        op, archs, rocm = self.op, self.archs, self.toolchain.rocm
        parts = {"DeepSpeed": op.deepspeed, "torch": probe().torch, "ROCm": rocm.release if rocm else ""}
        versions = {name: version for name, version in parts.items() if version}
        description = ", ".join(f"{name} {version}" for name, version in versions.items())
        label, folder = Label(op.name, self.key, self.toolchain.identity, archs, description), folders.first_writable()
        try:
            with locks.build_lock(folder, label):
                if path := self.cached():
                    return path
                say(f"building {op.name} for {', '.join(archs) or 'this CPU'} ({description}); later starts reuse it")
                if unknown := untested(versions, archs):
                    say(f"untested, but trying: {', '.join(unknown)}. Check the result with `ds-rocm-compat verify`")
                with locks.stage_folder(folder) as stage:
                    return store.publish(self._compile(stage, stage.parent / f"{label.stem}.log"), label, folder)
        except OSError as error:
            advice = f"If that folder is full or failing, set {folders.VARIABLE} to another."
            raise CompatError(f"Cannot build {op.name} in {folder.root}: {error}. {advice}") from error

    def _compile(self, folder: Path, log: Path) -> Path:
        # Imported here to keep a warm load short.
        from . import commands
        from .jobs import run_all
        from .plan import make_plan
        from .stage import stage

        start, plan = time.monotonic(), make_plan(probe(), self.op)
        commands.link_outside_folders(plan, self.toolchain, folder)
        stage(plan, folder)
        log.unlink(missing_ok=True)
        log.write_text("".join(f"# {name}: {outcome.why}\n" for name, outcome in plan.outcomes.items()), "utf-8")
        run_all(commands.compile_commands(plan, self.toolchain, self.archs), folder, log, self.slots)
        run_all([commands.link_command(plan, self.toolchain)], folder, log)
        say(f"built {self.op.name} in {time.monotonic() - start:.0f} s")
        return folder / commands.LIBRARY


def obtain_all(requests: list[Request]) -> list[Path]:
    """Side by side, since most ops have one long file that would leave the other cores idle."""
    from multiprocessing.pool import ThreadPool

    slots = threading.Semaphore(job_count())
    with ThreadPool(job_count()) as pool:
        return list(pool.imap(Request.obtain, [replace(request, slots=slots) for request in requests]))


def import_library(name: str, path: Path) -> ModuleType:
    copy = local_copy(path)
    spec = importlib.util.spec_from_file_location(name, copy)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.__file__ = str(path)
    _mark_gpus_without_code(copy)
    return module


def _mark_gpus_without_code(library: Path) -> None:
    """See csrc/platform/archs.h."""
    if (label := read_label(library)) and label.archs:
        mask = sum(1 << index for index, gpu in enumerate(gpus()) if not covers(label.archs, [gpu]))
        ctypes.c_uint64.in_dll(ctypes.CDLL(str(library)), "ds_rocm_compat_gpus_without_code").value = mask
