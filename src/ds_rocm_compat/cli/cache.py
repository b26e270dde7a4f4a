"""List, prune or clear the built ops."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable
from typing import Any

from ..cache import folders, upkeep
from ..messages import say
from .common import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", type=str.lower, choices=("list", "prune", "clear"))
    parser.add_argument("--days", type=int, default=30, help="prune what has been unused for this long (default: 30)")


def run(options: argparse.Namespace) -> dict[str, Any]:
    if options.days < 0:
        raise UsageError("--days cannot be negative")
    entries: list[upkeep.Listed] = []
    for folder in folders.search_path():
        if options.action == "list":
            entries += upkeep.listing(folder)
        elif os.access(folder.entries, os.W_OK):
            entries += upkeep.remove(folder, options.days if options.action == "prune" else -1)
        elif folder.entries.exists():
            say(f"leaving {folder.root}, which is read-only")
    return {"ok": True, "action": options.action, "entries": [_row(entry) for entry in entries]}


def _row(entry: upkeep.Listed) -> dict[str, Any]:
    label = entry.label
    return {
        "path": str(entry.path),
        "op": label.op if label else None,
        "archs": label.archs if label else (),
        "built_with": label.description if label else "damaged",
        "bytes": entry.size,
        "idle_days": int(entry.idle_days),
    }


def as_text(result: dict[str, Any]) -> Iterable[str]:
    for row in result["entries"]:
        yield f"{row['op'] or '?'} {','.join(row['archs'])} ({row['built_with']}), unused for {row['idle_days']} days"
        yield f"  {row['path']}"
    megabytes = sum(row["bytes"] for row in result["entries"]) / 1e6
    yield f"{'' if result['action'] == 'list' else 'removed '}{len(result['entries'])} entries, {megabytes:.1f} MB"
