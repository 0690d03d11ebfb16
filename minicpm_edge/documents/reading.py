"""Paths, globs and folders as named texts, ready for a prompt."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from minicpm_edge.errors import InputError
from minicpm_edge.files.sizes import human_size
from minicpm_edge.files.text import MAX_TEXT_BYTES, read_bytes
from minicpm_edge.options import ENCODING, Name, check_options
from minicpm_edge.text.values import valid_text

_WITH_PAGES = re.compile(r"(.+):((?:\d{1,6}(?:-\d{0,6})?,)*\d{1,6}(?:-\d{0,6})?)")
_NAMED = 3


@dataclass(frozen=True)
class Document:
    name: str
    text: str
    path: str

    def __str__(self) -> str:
        """Fenced, so that nothing in it can pass for the end of it."""
        fence = "`" * max([2, *map(len, re.findall("`+", self.text))]) + "`"
        return f"{self.name}:\n{fence}\n{self.text}\n{fence}"


class Documents(list[Document]):
    """As a string, it is all of them for a prompt. `left_out` has each path with its reason, and `notices` say so."""

    def __init__(self, documents: Iterable[Document], left_out: Mapping[str, str], notices: Iterable[str]) -> None:
        super().__init__(documents)
        self.left_out = dict(left_out)
        self.notices = [*([f"Left out: {_summary(left_out)}."] if left_out else []), *notices]

    def __str__(self) -> str:
        return "\n\n".join(map(str, self))


class _FileSource(NamedTuple):
    path: str
    pages: str | None = None
    in_a_folder: bool = False
    why_not: str | None = None


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if names[_NAMED:] else "")


def _grouped(remarks: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Each remark once, after the names of the files that it is about."""
    names: dict[str, list[str]] = {}
    for name, remark in dict.fromkeys(remarks):
        names.setdefault(remark, []).append(name)
    return [(_some(some), remark) for remark, some in names.items()]


def _summary(left_out: Mapping[str, str]) -> str:
    return "; ".join(f"{names} ({reason})" for names, reason in _grouped(left_out.items()))


def _sources(word: str) -> Iterator[_FileSource]:
    """Expands a path, a glob or a folder. One that matches nothing is kept, so that reading it reports the error."""
    if os.path.isdir(word):
        from minicpm_edge.documents.folders import walk

        yield from (_FileSource(path, None, True, reason) for path, reason in walk(word))
    elif os.path.exists(word):
        yield _FileSource(word)
    else:
        word, pages = found.groups() if (found := _WITH_PAGES.fullmatch(word)) else (word, None)
        matched = [] if os.path.exists(word) else sorted(filter(os.path.isfile, glob.glob(word, recursive=True)))
        yield from (_FileSource(path, pages) for path in matched or [word])


def _names(paths: Sequence[str], folders: Sequence[str]) -> list[str]:
    """Names relative to the current folder if that holds all the files, or else to the nearest folder that does."""
    whole, here = list(map(os.path.abspath, paths)), os.getcwd()
    base = os.path.commonpath([*map(os.path.dirname, whole), *map(os.path.abspath, folders)] or [here])
    base = here if os.path.commonpath([base, here]) == here else base
    return [valid_text(os.path.relpath(path, base)).replace("\n", " ") for path in whole]


def _too_much(sizes: Mapping[str, int]) -> InputError:
    largest = ", ".join(f"{n} ({human_size(sizes[n])})" for n in sorted(sizes, key=lambda n: -sizes[n])[:_NAMED])
    return InputError(
        f"These files hold {human_size(sum(sizes.values()))} of text or more, and the limit is "
        f"{human_size(MAX_TEXT_BYTES)}. The largest are {largest}. Pass fewer."
    )


def read_documents(*paths: Name, encoding: str | None = None) -> Documents:
    """A file that is named must be readable. In a folder, one that is not is left out."""
    from minicpm_edge.documents.file import File
    from minicpm_edge.documents.formats import most_bytes, text_of

    check_options({"encoding": encoding}, ENCODING)
    if odd := [path for path in paths if not isinstance(path, str | os.PathLike)]:
        raise InputError(f"{odd[0]!r} is not a path. Give each as an argument of its own.")
    words = [os.path.expanduser(path) for path in paths]
    # A file that is named wins over its being left out of a folder.
    chosen: dict[tuple[str, str | None], _FileSource] = {}
    for source in (source for word in words for source in _sources(word)):
        if (key := (os.path.abspath(source.path), source.pages)) not in chosen or not source.in_a_folder:
            chosen[key] = source
    names = _names([path for path, _ in chosen], list(filter(os.path.isdir, words)))
    documents, left_out, remarks, total = list[Document](), dict[str, str](), list[tuple[str, str]](), 0
    for (path, pages, in_a_folder, why_not), name in zip(chosen.values(), names, strict=True):
        if why_not:
            left_out[name] = why_not
            continue
        told: dict[str, None] = {}
        try:
            text = text_of(File(read_bytes(path, most_bytes(path)), path, encoding, pages, told.setdefault))
        except InputError as error:
            if not in_a_folder:
                raise
            left_out[name] = str(error).replace(f" {path}", "").removeprefix(f"{path} ").partition(". ")[0]
            continue
        remarks += [(name, remark) for remark in told]
        documents.append(Document(f"{name} (pages {pages})" if pages else name, text, path))
        if (total := total + len(text)) > MAX_TEXT_BYTES:
            raise _too_much({document.name: len(document.text) for document in documents})
    notices = [f"{names}: {remark}" for names, remark in _grouped(remarks)]
    if words and not (documents or left_out):
        notices.append(f"There is nothing to read in {', '.join(words)}.")
    return Documents(documents, left_out, notices)
