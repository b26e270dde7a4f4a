"""From an op to its module: look in the cache, else plan, stage, compile and publish."""

from __future__ import annotations

import importlib.util
import time
from pathlib import Path
from types import ModuleType

from .cache import folders, store
from .cache.entry import Label
from .cache.key import key_of
from .cache.local import local_copy
from .messages import CompatError, say
from .recipe.op import Op
from .stack import Stack, probe, untested
from .toolchain import Toolchain


def cached(op: Op, archs: tuple[str, ...], among: list[folders.Folder] | None = None) -> Path | None:
    stack = probe()
    try:
        identity: str | None = Toolchain.find(stack.torch_hip, op.on_gpu).identity()
    except CompatError:
        identity = None
    return store.find(op.name, key_of(stack, op), archs, identity, among)


def obtain(op: Op, archs: tuple[str, ...]) -> Path:
    """The op's library for these archs, built now if need be."""
    return cached(op, archs) or _build_once(probe(), op, archs)


def fill_cache(op: Op, archs: tuple[str, ...]) -> Path:
    """As `obtain`, but where the user has named folders, the library ends up in one of them."""
    from .cache import turns

    if not (named := folders.named()):
        return obtain(op, archs)
    if path := cached(op, archs, named):
        return path
    elsewhere, folder = cached(op, archs), folders.first_writable(named)
    if not elsewhere:
        return _build_once(probe(), op, archs)
    with turns.stage_folder(folder) as stage:
        return store.copy_entry(elsewhere, stage, folder)


def _build_once(stack: Stack, op: Op, archs: tuple[str, ...]) -> Path:
    from .cache import turns

    toolchain = Toolchain.find(stack.torch_hip, op.on_gpu)
    versions = {"torch": stack.torch} if op.is_ours else {"DeepSpeed": op.deepspeed, "torch": stack.torch}
    if toolchain.rocm:
        versions["ROCm"] = toolchain.rocm.release
    description = ", ".join(f"{name} {version}" for name, version in versions.items())
    label = Label(op.name, key_of(stack, op), toolchain.identity(), archs, description)
    folder = folders.first_writable()
    try:
        with turns.turn(folder, label):
            if path := store.find(op.name, label.key, archs, label.toolchain):
                return path
            say(f"building {op.name} for {', '.join(archs) or 'this CPU'} ({description}); later starts reuse it")
            if parts := untested(versions, archs):
                say(f"untested, but trying: {', '.join(parts)}. Check the result with `ds-rocm-compat verify`")
            with turns.stage_folder(folder) as stage:
                return store.publish(_compile(stack, op, toolchain, label, stage), label, folder)
    except OSError as error:
        raise CompatError(
            f"Cannot build {op.name} in {folder.root}: {error}. "
            f"If that folder is full or failing, set {folders.VARIABLE} to another."
        ) from error


def _compile(stack: Stack, op: Op, toolchain: Toolchain, label: Label, folder: Path) -> Path:
    # Imported here to keep a warm load short.
    from .jobs import run_all
    from .recipe import commands
    from .recipe.plan import make_plan
    from .recipe.stage import stage

    start = time.monotonic()
    plan = make_plan(stack, op)
    commands.link_outside_folders(plan, toolchain, folder)
    stage(plan, folder)
    log = folder.parent / f"{label.stem}.log"
    log.unlink(missing_ok=True)
    log.write_text("".join(f"# {name}: {outcome.why}\n" for name, outcome in plan.outcomes.items()), encoding="utf-8")
    run_all(commands.compile_commands(plan, toolchain, label.archs), folder, log)
    run_all([commands.link_command(plan, toolchain)], folder, log)
    say(f"built {op.name} in {time.monotonic() - start:.0f} s")
    return folder / commands.LIBRARY


def import_library(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, local_copy(path))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.__file__ = str(path)
    return module


def load(op: Op, archs: tuple[str, ...]) -> ModuleType:
    path = obtain(op, archs)
    try:
        return import_library(op.name, path)
    except (ImportError, FileNotFoundError) as error:
        if not path.exists():  # `cache clear` came in between
            return load(op, archs)
        raise CompatError(f"{op.name} is built, but does not load: {error}. Run `ds-rocm-compat doctor`.") from error
