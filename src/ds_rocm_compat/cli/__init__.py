"""The `ds-rocm-compat` command. Exit status: 0 fine, 1 something is broken, 2 bad usage."""

from __future__ import annotations

import argparse
import json
import sys

from ..messages import CompatError, warn
from .common import UsageError, version_of


def _parser() -> argparse.ArgumentParser:
    from . import bench, build, cache, doctor, fixes, verify

    parser = argparse.ArgumentParser("ds-rocm-compat", description="Makes DeepSpeed's compiled ops work on AMD GPUs.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version_of(parser.prog)}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (build, verify, bench, doctor, fixes, cache):
        command = commands.add_parser(
            module.__name__.rpartition(".")[2], help=module.__doc__, description=module.__doc__
        )
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(module=module, parser=command)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    return parser


def main() -> int:
    report, as_json = {"version": version_of("ds-rocm-compat")}, "--json" in sys.argv
    try:
        if sys.platform != "linux":  # where the commands cannot even be imported
            raise CompatError("It works only on Linux, so it is off here, and DeepSpeed runs as it would without it.")
        from ..builders.installed import stdout_to_stderr

        options = _parser().parse_args()
        as_json = options.json
        with stdout_to_stderr():
            result = options.module.run(options)
    except UsageError as error:
        options.parser.error(str(error))
    except (CompatError, OSError) as error:
        warn(str(error))
        if as_json:
            print(json.dumps({"ok": False, "error": str(error), **report}))
        return 1
    except KeyboardInterrupt:
        return 130
    print(json.dumps(result | report, indent=1) if as_json else "\n".join(options.module.as_text(result)))
    return 0 if result["ok"] else 1
