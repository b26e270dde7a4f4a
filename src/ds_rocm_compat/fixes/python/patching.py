"""Ways to change the classes, modules and objects of another project."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def replace(owner: Any, **replacements: Any) -> None:
    """Raises if a name is gone. A plain assignment would succeed after a rename, and leave the faulty code in use."""
    for name, replacement in replacements.items():
        getattr(owner, name)
        setattr(owner, name, replacement)


@contextmanager
def shadowed(owner: Any, **stand_ins: Any) -> Iterator[None]:
    """Gives one object or module other attributes for a while."""
    own = {name: value for name, value in vars(owner).items() if name in stand_ins}
    vars(owner).update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins:
            del vars(owner)[name]
        vars(owner).update(own)


def nothing(*args: Any, **kwargs: Any) -> None:
    """In place of a step that must not happen."""
