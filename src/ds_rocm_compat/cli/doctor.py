"""What was found, what will work, and what to do about the rest."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from ..doctor import examine


def run(options: argparse.Namespace) -> dict[str, Any]:
    ok, checks, ops = examine()
    return {"ok": ok, "checks": [asdict(finding) for finding in checks], "ops": [asdict(finding) for finding in ops]}


def as_text(result: dict[str, Any]) -> Iterable[str]:
    for section in ("checks", "ops"):
        for finding in result[section]:
            yield f"{finding['name']:<24}{finding['status']:<12}{finding['detail']}"
        yield ""
    yield "The main ops can work here." if result["ok"] else "The main ops cannot work here until the above is mended."
