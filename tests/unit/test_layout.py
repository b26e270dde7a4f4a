"""The package keeps to its rooms."""

import ast
from pathlib import Path

import ds_rocm_compat
from ds_rocm_compat import hook
from ds_rocm_compat.fixes.catalog import FIXES
from ds_rocm_compat.fixes.edits import Patch, Rewrite
from ds_rocm_compat.sources import PATCHES

PACKAGE = Path(ds_rocm_compat.__file__).parent
# Each imports only from those after it. The hook names modules above it, and imports none until DeepSpeed is.
ROOMS = (
    "__init__ __main__ cli verify serving models builders build cache fixes sources ops system hook messages".split()
)


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                rooms = [node.module.split(".")[0]] if node.module else [name.name for name in node.names]
                assert all(ROOMS.index(room) > ROOMS.index(parts[0]) for room in rooms), (parts, rooms)


MODELS = (
    "acceleration engines injected quantized fused hf checkpoint ranks gradients precision report unsupported".split()
)


def test_so_they_do_among_the_models_rooms():
    for path in (PACKAGE / "models").glob("*/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                rooms = [node.module.split(".")[0]] if node.module else [name.name for name in node.names]
                assert all(MODELS.index(room) > MODELS.index(path.parent.name) for room in rooms), (path, rooms)


def test_every_patch_is_used_and_every_python_fix_is_described():
    named = {
        f"{edit.name}.{type(edit).__name__.lower()}"
        for fix in FIXES
        for edit in fix.edits
        if isinstance(edit, (Patch, Rewrite))
    }
    assert named == {path.name for path in PATCHES.iterdir()}
    for ours, *_ in hook.PYTHON_FIXES.values():
        assert "\nWithout it: " in ast.get_docstring(ast.parse((PACKAGE / f"{ours.replace('.', '/')}.py").read_text()))
