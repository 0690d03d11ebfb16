"""Markdown through rich, with everything that is not formatting left as it was written."""

import re
from collections import Counter
from functools import cache

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Heading, Markdown, TableElement
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

_MATH = r"\\\(.+?\\\)|\\\[.+?\\\]|\$\$.+?\$\$|\$(?=\S)[^$\n`]{1,200}(?<=\S)\$(?!\d)"
# Formulas, a backslash and what follows it, stars between letters or digits, names such as __init__, and indents.
_LITERAL = re.compile(rf"{_MATH}|\\[^\n]|(?<=[A-Za-z0-9)])\*+(?=[A-Za-z0-9(])|__\w+__|\n +", re.DOTALL)


_WRITTEN = re.compile(r"[^\W_]")


def _keep_literal(state: StateInline, silent: bool) -> bool:
    match = _LITERAL.match(state.src, state.pos, state.posMax)
    if match:
        state.pending += "" if silent else match[0]
        state.pos = match.end()
    return bool(match)


@cache
def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
    # Each of these would swallow text: <...>, &amp;, backslashes, a[0](x), "[1]: note", and a line of = in a formula.
    parser.disable(["autolink", "entity", "escape", "link", "image", "reference", "lheading"])
    parser.inline.ruler.before("newline", "literal", _keep_literal)
    return parser


def highlight(code: str, language: str) -> list[Text]:
    """The highlighted text of each line. The theme uses the terminal's own colours, so it suits light and dark ones."""
    lines = Syntax("", language or "text", theme="ansi_dark", background_color="default").highlight(code + "\n")
    return list(lines.split("\n", allow_blank=True))[: code.count("\n") + 1]


class _RenderedCode(CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield from highlight(str(self.text).rstrip("\n"), self.lexer_name)


class _Heading(Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        self.text.justify = "left"
        yield self.text


class _RenderedTable(TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for part in super().__rich_console__(console, options):
            if isinstance(part, Table):
                for column in part.columns:
                    column.overflow = "fold"  # The default cuts long words short.
            yield part


class LiteralMarkdown(Markdown):
    elements = Markdown.elements | {
        "fence": _RenderedCode,
        "code_block": _RenderedCode,
        "heading_open": _Heading,
        "table_open": _RenderedTable,
    }

    def __init__(self, source: str) -> None:
        super().__init__("", hyperlinks=False, inline_code_theme="ansi_dark")
        self.parsed = _parser().parse(source)
        for token in self.parsed:
            for child in token.children or ():
                if child.type == "softbreak":
                    child.type = "hardbreak"  # A model's line breaks are intended, as in a poem or an address.


def shows_everything(source: str, shown: str) -> bool:
    """Whether every letter and digit is there. Markdown drops some: a table's extra cells, a list's own numbers."""
    return not Counter(_WRITTEN.findall(source)) - Counter(_WRITTEN.findall(shown))
