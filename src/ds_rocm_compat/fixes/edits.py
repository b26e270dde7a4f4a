"""The kinds of change that a fix can make. Each applies exactly, sees that it is not needed, or raises."""

from __future__ import annotations

import email
import fnmatch
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..sources import CSRC, PATCHES
from ..system.stack import Stack

_COMMENT = re.compile(r"//.*|/\*[\s\S]*?\*/")


class Unrecognised(Exception):
    """A source is neither as the fix expects it, nor fixed."""


class Outcome(NamedTuple):
    applies: bool
    why: str


@dataclass
class Draft:
    """An op's build, while the fixes work on it."""

    stack: Stack
    files: dict[str, str]
    sources: list[str]
    compile_flags: list[str] = field(default_factory=list)
    link_flags: list[str] = field(default_factory=list)

    def matching(self, pattern: str) -> list[str]:
        """Patterns are endings, so that one serves both copies of a header."""
        return sorted(path for path in self.files if fnmatch.fnmatchcase(f"/{path}", f"*/{pattern}"))


class Edit:
    def apply(self, draft: Draft) -> Iterator[Outcome]:
        raise NotImplementedError

    def text(self) -> str:
        """All that decides what it does, for the cache key."""
        return repr(self)


def _outcome(verb: str, paths: list[str], otherwise: str) -> Outcome:
    names = ", ".join(dict.fromkeys(path.rsplit("/", 1)[-1] for path in paths))
    return Outcome(bool(paths), f"{verb} {names}" if paths else otherwise)


def _squeezed(source: str) -> str:
    """Without comments and white space, which a reformat changes."""
    return "".join(_COMMENT.sub("", source).split())


@dataclass(frozen=True)
class _InFile(Edit):
    name: str

    def text(self) -> str:
        return (PATCHES / f"{self.name}.{type(self).__name__.lower()}").read_text(encoding="utf-8")


class Patch(_InFile):
    """patches/NAME.patch. A hunk's old lines must occur exactly once, unless its file has the `Fixed-If` text."""

    def hunks(self) -> Iterator[tuple[str, str, str]]:
        from unidiff.patch import PatchSet

        for diff in PatchSet(self.text()):
            for hunk in diff:
                old, new = ("".join(line.value for line in side) for side in (hunk.source_lines(), hunk.target_lines()))
                yield diff.path, f"\n{old}", f"\n{new}"

    def apply(self, draft: Draft) -> Iterator[Outcome]:
        marks, changed = email.message_from_string(self.text()).get_all("Fixed-If", []), []
        for files, old, new in self.hunks():
            if not draft.matching(files):
                raise Unrecognised(f"there is no {files}")
            for path in draft.matching(files):
                source = draft.files[path]
                if new in source or (old not in source and any(mark in source for mark in marks)):
                    continue
                if len(re.findall(f"(?={re.escape(old)})", source)) != 1:
                    raise Unrecognised(f"{path} does not have exactly one `{old.strip().splitlines()[0]}`")
                draft.files[path] = source.replace(old, new)
                changed.append(path)
        yield _outcome("patches", changed, "upstream has fixed it")


class Rewrite(_InFile):
    """patches/NAME.rewrite, for a form that recurs or varies. docs/contributing.md describes its rules."""

    def rules(self) -> list[dict[str, str]]:
        return [{"Files": "*", **email.message_from_string(rule)} for rule in self.text().strip().split("\n\n")]

    def apply(self, draft: Draft) -> Iterator[Outcome]:
        for rule in self.rules():
            paths = draft.matching(rule["Files"])
            changed = [path for path in paths if re.search(rule["Find"], draft.files[path])]
            draft.files |= {path: re.sub(rule["Find"], rule["Replace"], draft.files[path]) for path in changed}
            results = {path: _squeezed(draft.files[path]) for path in paths}
            for path, result in results.items():
                if "Never" in rule and (found := re.search(rule["Never"], result)):
                    raise Unrecognised(f"{path} has `{found[0][:60]}`")
            if ("Always" in rule or "Never" not in rule) and not re.search(rule["Always"], "".join(results.values())):
                raise Unrecognised(f"{rule['Files']} does not have `{rule['Find'][:60]}`")
            yield _outcome("rewrites", changed, "the sources don't have the fault")


@dataclass(frozen=True)
class Shim(Edit):
    """Leads the names that `binding` exports to csrc/shims/OP/entry_points.h.

    Each `#define` there ends with the digests of the parameter lists that upstream's function has had.
    """

    op: str
    binding: str

    def text(self) -> str:
        return f'#include "ds_rocm_compat/shims/{self.op}/entry_points.h"\n'

    def known_parameters(self) -> list[tuple[str, str]]:
        return re.findall(
            r"(?m)^#define ([a-z_]\w*) (.*)", (CSRC / f"shims/{self.op}/entry_points.h").read_text("utf-8")
        )

    def apply(self, draft: Draft) -> Iterator[Outcome]:
        declarations = _COMMENT.sub(
            "", "".join(text for path, text in draft.files.items() if path.endswith(("p", ".h")))
        )
        for name, known in self.known_parameters():
            for parameters in re.findall(
                rf"[\w>&*](?<!return)(?<!else)\s+{name}\s*\(([^(){{}};]*)\)\s*[{{;]", declarations
            ):
                if (digest := hashlib.sha256(_squeezed(parameters).encode()).hexdigest()[:6]) not in known:
                    raise Unrecognised(f"{name} has other parameters, with the digest {digest}")
        paths = draft.matching(self.binding)
        if [draft.files[path].count("\nPYBIND11_MODULE(") for path in paths] != [1]:
            raise Unrecognised(f"{self.binding} does not define exactly one module")
        draft.files[paths[0]] = draft.files[paths[0]].replace("\nPYBIND11_MODULE(", f"\n{self.text()}PYBIND11_MODULE(")
        yield _outcome("redirects", paths, "")


@dataclass(frozen=True)
class Translate(Edit):
    """Gives a CUDA name its HIP form, where this torch's hipify would not."""

    cuda: str
    hip: str

    def apply(self, draft: Draft) -> Iterator[Outcome]:
        name, is_known = re.compile(rf"\b{re.escape(self.cuda)}\b"), draft.stack.hipify_knows(self.cuda)
        paths = [] if is_known else [path for path, text in draft.files.items() if name.search(text)]
        draft.files |= {path: name.sub(self.hip, draft.files[path]) for path in paths}
        unneeded = "torch's hipify knows these names" if is_known else "the sources don't have the fault"
        yield Outcome(bool(paths), f"torch's hipify lacks {self.cuda}" if paths else unneeded)


@dataclass(frozen=True)
class Flags(Edit):
    compile: tuple[str, ...] = ()
    link: tuple[str, ...] = ()

    def apply(self, draft: Draft) -> Iterator[Outcome]:
        draft.compile_flags += self.compile
        draft.link_flags += self.link
        yield Outcome(True, f"adds {' '.join(self.compile + self.link)}")


@dataclass(frozen=True)
class Replace(Edit):
    """Leaves out the sources that match `patterns`, and compiles `own`, which start with `ds_rocm_compat/`."""

    patterns: tuple[str, ...]
    own: tuple[str, ...] = ()

    def apply(self, draft: Draft) -> Iterator[Outcome]:
        dropped = [path for pattern in self.patterns for path in draft.matching(pattern) if path in draft.sources]
        draft.sources = [path for path in dict.fromkeys((*draft.sources, *self.own)) if path not in dropped]
        yield _outcome("leaves out", dropped, "the builder lists no such source")
        yield _outcome("adds", [*self.own], "the builder lists no such source")
