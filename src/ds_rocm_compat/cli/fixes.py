"""Every fix, whether it applies here, and why."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from typing import Any

from ..adapter.describe import describe, is_built_by_us
from ..adapter.installed import builders
from ..adapter.support import UNSUPPORTED
from ..messages import CompatError
from ..recipe.catalog import FIXES, Fix
from ..recipe.plan import Plan, make_plan
from .common import enabled_stack


def run(options: argparse.Namespace) -> dict[str, Any]:
    try:
        stack, known = enabled_stack(), builders()
    except CompatError as error:  # nothing to mend here, which is no fault
        return {"ok": True, "errors": [], "fixes": [_row(fix, False, str(error), []) for fix in FIXES]}
    plans, errors = [], []
    for name, builder in known.items():
        if name not in UNSUPPORTED and is_built_by_us(builder):
            try:
                plans.append(make_plan(stack, describe(builder)))
            except CompatError as error:
                errors.append(str(error))
    return {"ok": not errors, "errors": list(dict.fromkeys(errors)), "fixes": [_judge(fix, plans) for fix in FIXES]}


def _judge(fix: Fix, plans: list[Plan]) -> dict[str, Any]:
    if not fix.edits:
        return _row(fix, True, "torch is a ROCm build", [])
    outcomes = {plan.op.name: plan.outcomes[fix.id] for plan in plans if fix.id in plan.outcomes}
    applied = {name: outcome for name, outcome in outcomes.items() if outcome.applies}
    reasons = dict.fromkeys(part for outcome in (applied or outcomes).values() for part in outcome.why.split("; "))
    return _row(fix, bool(applied), "; ".join(reasons) or "its op cannot be built from this DeepSpeed", list(applied))


def _row(fix: Fix, applies: bool, why: str, ops: list[str]) -> dict[str, Any]:
    facts = {"id": fix.id, "summary": fix.summary, "symptom": fix.symptom, "upstream": fix.upstream}
    return {**facts, "applies": applies, "why": why, "ops": ops}


def as_text(result: dict[str, Any]) -> Iterable[str]:
    for row in result["fixes"]:
        yield f"{row['id']:<26}{'applies' if row['applies'] else 'not needed':<12}{row['summary']}"
        yield f"{'':<38}{row['why']}"
    yield from result["errors"]
