"""How we talk to the user."""

import logging
import sys


class CompatError(RuntimeError):
    """Its message names the cause and the way out."""


class _DefaultHandler(logging.Handler):
    """Shows each message until the app sets up a handler that would."""

    def emit(self, record: logging.LogRecord) -> None:
        is_handled = len(_logger.handlers) > 1 or (_logger.propagate and logging.root.handlers)
        # Whole lines through `write` alone: apps replace stderr with objects that have little else.
        if sys.stderr and not is_handled:
            sys.stderr.write(f"ds-rocm-compat: {record.getMessage()}\n")


_logger = logging.getLogger("ds_rocm_compat")
_logger.addHandler(_DefaultHandler())
_logger.setLevel(_logger.level or logging.INFO)


def say(message: str) -> None:
    _logger.info(message)


def warn(message: str) -> None:
    """For something that the user asked for, and does not get."""
    _logger.warning(message)
