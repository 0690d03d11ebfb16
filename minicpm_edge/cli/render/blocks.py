"""Cuts streaming Markdown into finished blocks and a short unfinished tail, so each token costs the same."""

import re
from collections import deque
from dataclasses import dataclass
from functools import cache

_FENCE = re.compile(r"( *)(`{3,}(?=[^`]*$)|~{3,})\s*([\w+#.-]*)")
_STARTS_BLOCK = re.compile(r" ?([-*+]|\d{1,9}[.)]) |#{1,6} ")
_MATH_ENDS = {"\\[": "\\]", "$$": "$$"}
_TABLE_RULE = re.compile(r"[ |:]*-[ |:-]*$")
# A block that grows past this is finished early, at the price of a line break or a repeated table header.
MAX_TAIL = 2000
# A line of code is highlighted after this many earlier ones, which is enough for most strings and comments.
_CODE_CONTEXT = 24


def is_language(name: str) -> bool:
    return name.lower() in _languages()


@cache
def _languages() -> frozenset[str]:
    from pygments.lexers import get_all_lexers

    return frozenset({"plaintext", "txt"}).union(*(aliases for _, aliases, *_ in get_all_lexers(plugins=False)))


@dataclass(frozen=True)
class Prose:
    source: str
    spaced: bool  # whether a blank line comes before it


@dataclass(frozen=True)
class CodeBlock:
    lines: tuple[str, ...]
    spaced: bool
    language: str
    earlier: tuple[str, ...]


MarkdownBlock = Prose | CodeBlock


class BlockCutter:
    def __init__(self) -> None:
        self._partial = ""
        self._lines: list[str] = []
        self._finished: list[MarkdownBlock] = []
        self._spaced = False
        self._closer: re.Pattern[str] | None = None  # inside code or display math, the line that ends it
        self._math, self._language = False, ""
        self._earlier: deque[str] = deque(maxlen=_CODE_CONTEXT)

    def feed(self, text: str) -> list[MarkdownBlock]:
        *lines, self._partial = (self._partial + text).split("\n")
        for line in lines:
            (self._add_verbatim if self._closer else self._add_prose)(line)
        while len(self._partial) > MAX_TAIL:
            cut = self._partial.rfind(" ", MAX_TAIL // 2, MAX_TAIL) + 1 or MAX_TAIL
            self._lines.append(self._partial[:cut])
            self._partial = self._partial[cut:]
            self._finish_block()
        if self._closer:
            self._finish_block()
        finished, self._finished = self._finished, []
        return finished

    def finish(self) -> list[MarkdownBlock]:
        blocks = self.feed("\n" if self._partial else "")
        self._finish_block()
        return blocks + self.feed("")

    def tail(self) -> MarkdownBlock | None:
        lines = self._lines + ([self._partial] if self._partial.strip(" `") else [])
        return self._block(lines) if lines else None

    def _block(self, lines: list[str]) -> MarkdownBlock:
        if self._closer:
            return CodeBlock(tuple(lines), self._spaced, self._language, tuple(self._earlier))
        return Prose("\n".join(lines), self._spaced)

    def _finish_block(self) -> None:
        if self._lines:
            self._finished.append(self._block(self._lines))
            self._earlier.extend(self._lines)
            self._lines, self._spaced = [], False

    def _add_verbatim(self, line: str) -> None:
        closes = bool(self._closer and self._closer.match(line))
        if self._math or not closes:
            self._lines.append(line)
        if closes:
            self._finish_block()
            self._closer, self._spaced = None, not self._math

    def _add_prose(self, line: str) -> None:
        fence, math_end = _FENCE.match(line), _MATH_ENDS.get(line.strip())
        if fence or math_end or not line.strip() or _STARTS_BLOCK.match(line):
            self._finish_block()
        if fence:
            self._open(rf" {{0,{len(fence[1]) + 3}}}{fence[2]}{fence[2][0]}*\s*$", fence[3], math=False)
            if line[fence.end() :].strip() or (fence[3] and not is_language(fence[3])):
                self._lines.append(line.strip(" `~"))  # More than a language's name follows the fence.
        elif math_end:
            self._open(rf".*{re.escape(math_end)}|\s*$", "", math=True)
            self._lines.append(line)
        elif not line.strip():
            self._spaced = True
        else:
            if sum(map(len, self._lines)) > MAX_TAIL:
                header = self._lines[:2] if len(self._lines) > 2 and _TABLE_RULE.match(self._lines[1]) else []
                self._finish_block()
                self._lines = header
            self._lines.append(line)

    def _open(self, closer: str, language: str, math: bool) -> None:
        self._closer, self._language, self._math = re.compile(closer), language, math
        self._spaced |= not math
        self._earlier.clear()
