"""Every fix, whether it applies here, and why."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
from collections.abc import Iterable
from typing import Any, NamedTuple

from .. import hook
from ..build.plan import Plan, make_plan
from ..builders.describe import describe, is_built_by_us
from ..builders.installed import builders
from ..fixes.catalog import FIXES
from ..fixes.fix import Fix
from ..messages import CompatError
from ..ops import facts_of
from .common import enabled_stack

ISSUES = "https://github.com/deepspeedai/DeepSpeed/issues"


class Row(NamedTuple):
    id: str
    summary: str
    symptom: str
    applies: bool
    why: str
    upstream: str = ""
    ops: tuple[str, ...] = ()


def run(options: argparse.Namespace) -> dict[str, Any]:
    plans, errors, absent = [], [], ""
    try:
        stack, known = enabled_stack(), builders()
    except CompatError as error:  # nothing to fix here, which is no fault
        known, absent = {}, str(error)
    for name, builder in known.items():
        try:
            if is_built_by_us(builder) and not facts_of(name).unsupported:
                plans.append(make_plan(stack, describe(builder)))
        except CompatError as error:
            errors.append(str(error))
    rows = [_python_row(name, absent) for name in hook.PYTHON_FIXES] + [_row(fix, plans, absent) for fix in FIXES]
    errors += hook.failures.values()
    return {"ok": not errors, "errors": list(dict.fromkeys(errors)), "fixes": [row._asdict() for row in rows]}


def _row(fix: Fix, plans: list[Plan], absent: str) -> Row:
    outcomes = {plan.op.name: plan.outcomes[fix.id] for plan in plans if fix.id in plan.outcomes}
    applied = {name: outcome for name, outcome in outcomes.items() if outcome.applies}
    reasons = dict.fromkeys(part for outcome in (applied or outcomes).values() for part in outcome.why.split("; "))
    why = absent or "; ".join(reasons) or "its op cannot be built from this DeepSpeed"
    upstream = f"{ISSUES}/{fix.issue}" if fix.issue else ""
    return Row(fix.id, fix.summary, fix.symptom, bool(applied), why, upstream, tuple(applied))


def _python_row(name: str, absent: str) -> Row:
    """It is described by its module's docstring, read here without running the module, which may need torch."""
    ours, watched = f"{hook.__package__}.{hook.PYTHON_FIXES[name][0]}", hook.PYTHON_FIXES[name][1]
    spec: Any = importlib.util.find_spec(ours)
    summary, _, symptom = " ".join(spec.loader.get_code(ours).co_consts[0].split()).partition(" Without it: ")
    if not absent:
        with contextlib.suppress(ImportError):
            importlib.import_module(watched)
    unneeded = absent or hook.outcomes.get(name, None if name in hook.failures else f"{watched} cannot be imported")
    summary = summary.partition(". ")[0].rstrip(".")
    return Row(name, summary, symptom.rstrip("."), not unneeded, unneeded or f"patches {watched}")


def as_text(result: dict[str, Any]) -> Iterable[str]:
    for row in result["fixes"]:
        yield f"{row['id']:<26}{'applies' if row['applies'] else 'not needed':<12}{row['summary']}"
        yield from (f"{'':<38}{line}" for line in (f"without it: {row['symptom']}", row["why"]))
    yield from result["errors"]
