"""How we talk to the user."""

import sys


class CompatError(RuntimeError):
    """Its message names the cause and the way out."""


def say(message: str) -> None:
    # Whole lines through `write` alone: apps replace stderr with objects that have little else.
    if sys.stderr:
        sys.stderr.write(f"ds-rocm-compat: {message}\n")
