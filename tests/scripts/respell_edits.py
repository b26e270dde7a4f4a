"""respell_edits.py TREE: changes the target of each edit in turn, and reports what the edit then does."""

import copy
import dataclasses
import json
import re
import sys

from trees import ops_of

from ds_rocm_compat.fixes.catalog import FIXES
from ds_rocm_compat.fixes.edits import Draft, Patch, Replace, Rewrite, Shim, Translate, Unrecognised
from ds_rocm_compat.system.stack import probe


def respelled(text):
    """The same tokens, in a spelling that no edit was written for."""
    return re.sub(r"(?<=\w)(?=[^\w.])|(?<=\.)(?=[a-z])", " /**/ ", text, count=1)


def with_change(draft, path, span, change):
    text = draft.files[path]
    return dataclasses.replace(
        draft, files={**draft.files, path: text[: span[0]] + change(text[span[0] : span[1]]) + text[span[1] :]}
    )


def variants(edit, draft):
    """Each target's name, how it was changed, the changed draft, and which of the edit's outcomes is its."""
    if isinstance(edit, Rewrite):
        targets = [(rule["Files"], rule["Find"], index) for index, rule in enumerate(edit.rules())]
    elif isinstance(edit, Patch):
        targets = [(files, re.escape(old), 0) for files, old, _ in edit.hunks()]
    else:
        targets = [("*", rf"\b{re.escape(edit.cuda)}\b", 0)] if isinstance(edit, Translate) else []
    for number, (files, pattern, index) in enumerate(targets):
        found = [(path, match) for path in draft.matching(files) for match in re.finditer(pattern, draft.files[path])]
        for path, match in [] if isinstance(edit, Translate) else found[:1] + found[-1:]:  # a name has one spelling
            changed = with_change(draft, path, match.span(), respelled)
            if len(re.findall(pattern, changed.files[path])) < len(re.findall(pattern, draft.files[path])):
                yield number, "respelled", changed, index
        if found:
            files = draft.files | {path: re.sub(pattern, "\n", draft.files[path]) for path, _ in found}
            yield number, "removed", dataclasses.replace(draft, files=files), index
    if isinstance(edit, Replace) and any(
        path in draft.sources for pattern in edit.patterns for path in draft.matching(pattern)
    ):
        yield 0, "removed", dataclasses.replace(draft, sources=[]), 0
    if isinstance(edit, Shim):
        for name, _ in edit.known_parameters():
            files = {path: re.sub(rf"(\s{name}\()", r"\1int added, ", text) for path, text in draft.files.items()}
            if files != draft.files:
                yield name, "respelled", dataclasses.replace(draft, files=files), 0


report = []
for op in ops_of(sys.argv[1]):
    draft = Draft(probe(), dict(op.files), list(op.sources))
    for fix, edit in [(each, its) for each in FIXES if each.concerns(op) for its in each.edits]:
        for target, how, changed, index in variants(edit, draft):
            try:
                result = "applied" if list(edit.apply(copy.deepcopy(changed)))[index].applies else "not needed"
            except Unrecognised:
                result = "stopped"
            report.append(
                {"op": op.name, "fix": fix.id, "edit": repr(edit), "target": target, "how": how, "result": result}
            )
        list(edit.apply(draft))
print(json.dumps(report))
