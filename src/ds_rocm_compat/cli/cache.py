"""List, prune, remove or clear the built ops."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..cache import folders, upkeep
from ..messages import say
from .common import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", type=str.lower, choices=("list", "prune", "remove", "clear"))
    parser.add_argument("names", nargs="*", metavar="ENTRY", help="to remove: its path or file name, as `list` has it")
    parser.add_argument("--days", type=int, default=30, help="prune what has been unused for this long (default: 30)")


def run(options: argparse.Namespace) -> dict[str, Any]:
    if options.days < 0:
        raise UsageError("--days cannot be negative")
    if bool(options.names) != (options.action == "remove"):
        raise UsageError("`remove`, and nothing else, takes the entries to remove")
    # Loads fall back to the default folder. Whoever names a folder does not mean that one.
    found = {folder: list(upkeep.listing(folder)) for folder in folders.named() or folders.search_path()}
    entries = [entry for listed in found.values() for entry in listed]
    for name in options.names:
        if not any(_is_named(entry, name) for entry in entries):
            raise UsageError(f"{name[:200]!r} is not in the cache; see `ds-rocm-compat cache list`")
    if options.action != "list":
        entries = [entry for folder, listed in found.items() for entry in _remove(folder, listed, options)]
    return {"ok": True, "action": options.action, "entries": [_row(entry) for entry in entries]}


def _is_named(entry: upkeep.Listed, name: str) -> bool:
    return name.strip() == entry.path.name or Path(name.strip()).resolve() == entry.path.resolve()


def _remove(folder: folders.Folder, listed: list[upkeep.Listed], options: argparse.Namespace) -> list[upkeep.Listed]:
    if not os.access(folder.entries, os.W_OK):
        if folder.entries.exists():
            say(f"leaving {folder.root}, which is read-only")
        return []
    if options.action == "prune":
        chosen = [entry for entry in listed if entry.is_surely_unused(options.days)]
        if idle := sum(entry.idle_days >= options.days for entry in listed if entry not in chosen):
            say(f"keeping {idle} old entries in {folder.root}, which others may use. `cache remove` takes them by name")
    else:
        chosen = [entry for entry in listed if not options.names or any(_is_named(entry, n) for n in options.names)]
    upkeep.remove(folder, chosen)
    return chosen


def _row(entry: upkeep.Listed) -> dict[str, Any]:
    label = entry.label
    return {
        "path": str(entry.path),
        "op": label.op if label else None,
        "archs": label.archs if label else (),
        "built_with": label.description if label else "damaged" if entry.is_readable else "unreadable",
        "bytes": entry.size,
        "idle_days": int(entry.idle_days),
    }


def as_text(result: dict[str, Any]) -> Iterable[str]:
    for row in result["entries"]:
        yield f"{row['op'] or '?'} {','.join(row['archs'])} ({row['built_with']}), unused for {row['idle_days']} days"
        yield f"  {row['path']}"
    megabytes = sum(row["bytes"] for row in result["entries"]) / 1e6
    yield f"{'' if result['action'] == 'list' else 'removed '}{len(result['entries'])} entries, {megabytes:.1f} MB"
