"""Applies the catalog to an op's sources, in memory."""

from __future__ import annotations

from dataclasses import dataclass

from ..fixes.catalog import FIXES
from ..fixes.edits import Draft, Outcome, Unrecognised
from ..fixes.fix import Fix
from ..messages import CompatError
from ..sources import OURS, Op
from ..system.stack import TESTED, Stack

JOINED = "our_kernels.hip"


@dataclass(frozen=True)
class Plan:
    op: Op
    draft: Draft
    outcomes: dict[str, Outcome]  # by fix id


def make_plan(stack: Stack, op: Op) -> Plan:
    draft = Draft(stack, dict(op.files), list(op.sources))
    outcomes: dict[str, Outcome] = {}
    fixes = {fix.id: fix for fix in FIXES}
    for fix in (fix for fix in FIXES if fix.concerns(op)):
        for name in fix.requires.split():
            assert name in outcomes or not fixes[name].concerns(op), f"{fix.id} must come after {name}"
        outcomes[fix.id] = _apply(fix, draft, op)
    if not op.is_ours:
        _join_our_kernels(draft)
    return Plan(op, draft, outcomes)


def _join_our_kernels(draft: Draft) -> None:
    """Most of a small file's time goes to HIP's headers. Together they still end before the binding does."""
    if ours := [source for source in draft.sources if source.startswith(OURS)]:
        draft.files[JOINED] = "".join(f'#include "{source}"\n' for source in ours)
        draft.sources = [*(source for source in draft.sources if source not in ours), JOINED]


def _apply(fix: Fix, draft: Draft, op: Op) -> Outcome:
    try:
        outcomes = [outcome for edit in fix.edits for outcome in edit.apply(draft)]
    except Unrecognised as error:
        raise CompatError(
            f"Cannot build {op.name}: the fix {fix.id} does not recognise the sources of DeepSpeed {op.deepspeed} "
            f"({error}). Upgrade ds-rocm-compat, or run `pip install --force-reinstall --no-deps "
            f"'deepspeed<={TESTED['DeepSpeed'][1]}'`. DS_ROCM_COMPAT=0 builds without any fix."
        ) from None
    applied = [outcome for outcome in outcomes if outcome.applies]
    return Outcome(bool(applied), "; ".join(dict.fromkeys(outcome.why for outcome in applied or outcomes)))
