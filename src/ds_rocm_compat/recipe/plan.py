"""Applies the catalog to an op's sources, in memory."""

from __future__ import annotations

from dataclasses import dataclass

from ..messages import CompatError
from ..stack import TESTED, Stack
from .catalog import FIXES, Fix
from .edits import Draft, Outcome, Unrecognised
from .op import Op


@dataclass(frozen=True)
class Plan:
    op: Op
    draft: Draft
    outcomes: dict[str, Outcome]  # by fix id


def make_plan(stack: Stack, op: Op) -> Plan:
    draft = Draft(stack, dict(op.files), list(op.sources))
    outcomes = {fix.id: _apply(fix, draft, op) for fix in FIXES if fix.concerns(op)}
    return Plan(op, draft, outcomes)


def _apply(fix: Fix, draft: Draft, op: Op) -> Outcome:
    try:
        outcomes = [edit.apply(draft) for edit in fix.edits] or [Outcome(True, "torch is a ROCm build")]
    except Unrecognised as error:
        raise CompatError(
            f"Cannot build {op.name}: the fix {fix.id} does not recognise the sources of DeepSpeed {op.deepspeed} "
            f"({error}). Upgrade ds-rocm-compat, or run `pip install --force-reinstall --no-deps "
            f"'deepspeed<={TESTED['DeepSpeed'][1]}'`. DS_ROCM_COMPAT=0 builds without any fix."
        ) from None
    applied = [outcome for outcome in outcomes if outcome.applies]
    return Outcome(bool(applied), "; ".join(dict.fromkeys(outcome.why for outcome in applied or outcomes)))
