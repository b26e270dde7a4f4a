import re

from stacks import CHECKOUT


def test_links_lead_somewhere():
    for source in (CHECKOUT / "README.md", *(CHECKOUT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", source.read_text()):
            assert (source.parent / target).exists(), (source.name, target)
