"""without_fix.py FIX ARGUMENT...: the command line, with one fix taken out. Give it a cache of its own."""

import sys

from ds_rocm_compat.cli import main
from ds_rocm_compat.recipe import plan

removed = sys.argv.pop(1)
assert any(fix.id == removed for fix in plan.FIXES)
needing_it = ["unreached-code"] if removed.endswith("entry-points") else []
plan.FIXES = tuple(fix for fix in plan.FIXES if fix.id not in (removed, *needing_it))
sys.exit(main())
