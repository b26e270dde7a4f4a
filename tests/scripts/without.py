"""Builds without some of the fixes."""

from ds_rocm_compat.build import plan
from ds_rocm_compat.build.stage import stage
from ds_rocm_compat.builders.describe import describe
from ds_rocm_compat.builders.installed import builders
from ds_rocm_compat.sources import CSRC
from ds_rocm_compat.system.stack import probe


def drop_fixes(names):
    """And those that require them."""
    assert set(names) <= {fix.id for fix in plan.FIXES}
    plan.FIXES = [fix for fix in plan.FIXES if not {fix.id, *fix.requires.split()} & set(names)]


def staged(op, folder, without):
    """Its plan, and its include folders."""
    drop_fixes(without)
    made = plan.make_plan(probe(), describe(builders()[op]))
    stage(made, folder)
    (folder / "compat").mkdir()
    (folder / "compat/ds_rocm_compat").symlink_to(CSRC)
    return made, [str(folder / path) for path in ("compat", *made.op.include_dirs)]
