"""The tables in the manual follow from the code. `tests/rig/tools tests/test_docs.py` prints the table of fixes."""

import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "src"))

from stacks import CHECKOUT, MATRIX, NEWEST, OLDEST  # noqa: E402

from ds_rocm_compat.adapter.support import UNSUPPORTED  # noqa: E402
from ds_rocm_compat.recipe.catalog import FIXES  # noqa: E402


def page(name):
    return (CHECKOUT / "docs" / name).read_text()


def table_of_fixes():
    rows = ["| Fix | Ops | What it does | Without it |", "|---|---|---|---|"]
    for fix in FIXES:
        name = f"[{fix.id}]({fix.upstream})" if fix.upstream else fix.id
        rows.append(f"| {name} | {', '.join(fix.ops) or 'none: torch'} | {fix.summary} | {fix.symptom} |")
    return "\n".join(rows)


def test_the_table_of_fixes_is_the_catalog():
    assert table_of_fixes() in page("fixes.md")


def test_the_matrix_is_documented():
    rows = re.findall(r"(?m)^\| (6\.\d) \| (gfx\d+) \| ([\d.]+) \| ([\d.]+) \|", page("support.md"))
    assert sorted(rows) == sorted((stack.rocm, stack.gpu, stack.deepspeed, stack.torch) for stack in MATRIX)


def test_every_op_is_documented():
    ops = {finding["name"] for stack in (OLDEST, NEWEST) for finding in stack.cli_json("doctor")["ops"]}
    assert [op for op in ops if f"`{op}`" not in page("support.md")] == []
    assert [reason for reason in UNSUPPORTED.values() if reason not in page("support.md")] == []


def test_links_lead_somewhere():
    for source in (CHECKOUT / "README.md", *(CHECKOUT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", source.read_text()):
            assert (source.parent / target).exists(), (source.name, target)


if __name__ == "__main__":
    print(table_of_fixes())
