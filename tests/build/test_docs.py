"""The tables in the manual follow from the code."""

import re

from stacks import CHECKOUT, MATRIX, NEWEST, OLDEST, UNSUPPORTED


def page(name):
    return (CHECKOUT / "docs" / name).read_text()


def test_the_matrix_is_documented():
    rows = re.findall(r"(?m)^\| (\d+\.\d) \| (gfx\w+) \| ([\d.]+) \| ([\d.]+) \|", page("support.md"))
    assert sorted(rows) == sorted((stack.rocm, stack.gpu, stack.deepspeed, stack.torch) for stack in MATRIX)


def test_every_op_is_documented():
    ops = {finding["name"] for stack in (OLDEST, NEWEST) for finding in stack.cli_json("doctor")["ops"]}
    assert [op for op in ops if f"`{op}`" not in page("support.md")] == []
    assert [reason for reason in UNSUPPORTED.values() if reason not in page("support.md")] == []
