"""without_fix.py FIX ARGUMENT...: the command line, with one fix taken out. Give it a cache of its own."""

import sys

from without import drop_fixes

from ds_rocm_compat.cli import main

drop_fixes([sys.argv.pop(1)])
sys.exit(main())
