"""The kinds of change that a fix can make. Each applies exactly, sees that it is not needed, or raises."""

from __future__ import annotations

import email
import fnmatch
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from ..stack import Stack
from .data import PATCHES


class Unrecognised(Exception):
    """A source is neither as the fix expects it, nor mended."""


class Outcome(NamedTuple):
    applies: bool
    why: str


@dataclass
class Draft:
    """An op's build, while the fixes work on it."""

    stack: Stack
    files: dict[str, str]
    sources: list[str]
    own_sources: list[str] = field(default_factory=list)  # in csrc/
    compile_flags: list[str] = field(default_factory=list)
    link_flags: list[str] = field(default_factory=list)

    def matching(self, pattern: str) -> list[str]:
        return sorted(path for path in self.files if fnmatch.fnmatchcase(f"/{path}", f"*/{pattern}"))


class Edit:
    def apply(self, draft: Draft) -> Outcome:
        raise NotImplementedError

    def text(self) -> str:
        """All that decides what it does, for the cache key."""
        return repr(self)


def _names(paths: list[str]) -> str:
    return ", ".join(dict.fromkeys(path.rsplit("/", 1)[-1] for path in paths))


@dataclass(frozen=True)
class Patch(Edit):
    """A diff in patches/. Its paths are endings, so that one diff serves both copies of a header.

    Line numbers are ignored: a hunk's old lines must occur exactly once. The `Mended-If` header
    holds text by which to know upstream's own mend.
    """

    name: str

    def text(self) -> str:
        return (PATCHES / f"{self.name}.patch").read_text(encoding="utf-8")

    def apply(self, draft: Draft) -> Outcome:
        from unidiff.patch import PatchSet

        text = self.text()
        marks = email.message_from_string(text).get_all("Mended-If", [])
        changed, mended = [], []
        for diff in PatchSet(text):
            paths = draft.matching(diff.path)
            if not paths:
                raise Unrecognised(f"there is no {diff.path}")
            for path in paths:
                for hunk in diff:
                    old = "\n" + "".join(line.value for line in hunk.source_lines())
                    new = "\n" + "".join(line.value for line in hunk.target_lines())
                    source = draft.files[path]
                    if new in source or (old not in source and any(mark in source for mark in marks)):
                        mended.append(path)
                    elif len(re.findall(f"(?={re.escape(old)})", source)) == 1:
                        draft.files[path] = source.replace(old, new)
                        changed.append(path)
                    else:
                        raise Unrecognised(f"{path} does not have exactly one `{old.strip().splitlines()[0]}`")
        return Outcome(True, f"patches {_names(changed)}") if changed else Outcome(False, f"{_names(mended)} is mended")


@dataclass(frozen=True)
class Rewrite(Edit):
    """Replaces a form wherever it occurs. `leftover` finds the same fault in a form that we don't know."""

    pattern: str
    replacement: str
    files: str = "*"
    leftover: str = ""

    def apply(self, draft: Draft) -> Outcome:
        changed = []
        for path in draft.matching(self.files):
            draft.files[path], count = re.subn(self.pattern, self.replacement, draft.files[path])
            if count:
                changed.append(path)
            if self.leftover and (found := re.search(self.leftover, draft.files[path])):
                raise Unrecognised(f"{path} has `{found[0].strip()}`")
        return Outcome(True, f"rewrites {_names(changed)}") if changed else Outcome(False, "the sources don't have it")


@dataclass(frozen=True)
class Translate(Edit):
    """Gives a CUDA name its HIP form, where this torch's hipify would not."""

    cuda: str
    hip: str

    def apply(self, draft: Draft) -> Outcome:
        if draft.stack.hipify_knows(self.cuda):
            return Outcome(False, "torch's hipify knows these names")
        outcome = Rewrite(rf"\b{re.escape(self.cuda)}\b", self.hip).apply(draft)
        return Outcome(True, f"torch's hipify lacks {self.cuda}") if outcome.applies else outcome


@dataclass(frozen=True)
class Flags(Edit):
    compile: tuple[str, ...] = ()
    link: tuple[str, ...] = ()

    def apply(self, draft: Draft) -> Outcome:
        draft.compile_flags += self.compile
        draft.link_flags += self.link
        return Outcome(True, f"adds {' '.join(self.compile + self.link)}")


@dataclass(frozen=True)
class Replace(Edit):
    """Leaves out the sources that match `patterns`, and compiles `own` from csrc/."""

    patterns: tuple[str, ...]
    own: tuple[str, ...] = ()

    def apply(self, draft: Draft) -> Outcome:
        dropped = [path for pattern in self.patterns for path in draft.matching(pattern) if path in draft.sources]
        draft.sources = [path for path in draft.sources if path not in dropped]
        draft.own_sources += [path for path in self.own if path not in draft.own_sources]
        changes = [
            f"{verb} {_names(paths)}" for verb, paths in (("leaves out", dropped), ("adds", [*self.own])) if paths
        ]
        return Outcome(True, " and ".join(changes)) if changes else Outcome(False, "the builder lists no such source")
