"""Sums results up by function and dtype."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from .runner import Result


def summarise(results: list[Result]) -> dict[str, Any]:
    groups: dict[tuple[str, str, str], list[Result]] = defaultdict(list)
    for result in results:
        groups[result.op, result.function, result.dtype].append(result)
    rows = [
        {
            "op": op,
            "function": function,
            "dtype": dtype,
            "cases": len(group),
            "failed": sum(result.status != "ok" for result in group),
            "worst_error": _worst([result.error for result in group]),
        }
        for (op, function, dtype), group in sorted(groups.items())
    ]
    failures = [asdict(result) for result in results if result.status != "ok"]
    return {"ok": not failures, "cases": len(results), "functions": rows, "failures": failures}


def _worst(errors: list[float | None]) -> float | None:
    return None if None in errors else float(f"{max(error or 0 for error in errors):.2g}")


def as_text(summary: dict[str, Any]) -> Iterable[str]:
    line = "{:<23}{:<38}{:<7}{:>6}{:>13}  {}".format
    yield line("op", "function", "dtype", "cases", "worst error", "")
    for row in summary["functions"]:
        error = "-" if row["worst_error"] is None else f"{row['worst_error']:.1e}"
        verdict = f"{row['failed']} FAILED" if row["failed"] else "ok"
        yield line(row["op"], row["function"], row["dtype"], row["cases"], error, verdict)
    for failure in summary["failures"][:20]:
        yield "{op} {function} {dtype} {case}: {status}: {detail}".format(**failure)
    yield f"{len(summary['failures'])} of {summary['cases']} cases failed"
