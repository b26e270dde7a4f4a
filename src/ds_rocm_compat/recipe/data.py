"""Where our headers and patches are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has them inside the package; a checkout has them at its top.
_ROOT = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent.parent

CSRC = _ROOT / "csrc"
PATCHES = _ROOT / "patches"
RECIPE = _PACKAGE / "recipe"
