"""Rich text, as TextEdit and Word save it. As with Word's documents, what anydoc would misread is rewritten first."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from minicpm_edge.documents.file import HIDDEN_TEXT, TRACKED_CHANGES, File
from minicpm_edge.documents.limits import check_tags, damaged
from minicpm_edge.documents.office.markdown import as_markdown
from minicpm_edge.documents.symbols import TICKED, UNTICKED, as_shown, is_symbol_font

_TOKEN = re.compile(
    r"(?P<text>(?:[^\\{}]++|\\u-?\d+ ?|\\'..|\\[\\{}~_-])++)|\\(?P<word>[a-zA-Z]+|\*)(?P<number>-?\d+)? ?|\\?.",
    re.DOTALL,
)
_FONT = re.compile(r"\\f(\d+)(?:\\[a-z]+-?\d* ?|\{\\\*[^{}]*\}| ){0,12}([^\\{};]{1,40})")
_TICK_BOX = re.compile(r"(?:(?!\\field).){0,3000}?\\fftype1(?!\d)[^{}]*", re.DOTALL)
_WITHOUT_TEXT = ("*", "fonttbl", "colortbl", "stylesheet", "info", "pict", "objdata")
_UNREAD = re.compile("(header|footer)[lrf]?|annotation")
_SWITCHES = {"v": "is_hidden", "deleted": "is_deleted", "revised": "is_inserted"}
_SCRIPTS = {"super": "sup", "up": "sup", "sub": "sub", "dn": "sub", "nosupersub": ""}
_MAX_TAGS = 4_000_000


class _State(NamedTuple):
    """The formatting within one pair of braces."""

    is_text: bool = True
    is_unread: bool = False
    is_hidden: bool = False
    is_deleted: bool = False
    is_inserted: bool = False
    script: str = ""
    font: str | None = None

    def after(self, word: str, number: str | None, fonts: dict[str, str]) -> "_State":
        if word == "plain":
            return _State(self.is_text, self.is_unread)
        if word in _SWITCHES:
            return self._replace(**{_SWITCHES[word]: number != "0"})  # type: ignore[arg-type]
        if word in _SCRIPTS:
            return self._replace(script="" if number in ("0", "1", "2", "3") else _SCRIPTS[word])
        if word == "f":
            return self._replace(font=fonts.get(number or ""))
        if _UNREAD.fullmatch(word):
            return self._replace(is_unread=True, is_text=True)
        if word in _WITHOUT_TEXT or word in ("footnote", "shptxt"):
            return self._replace(is_text=word not in _WITHOUT_TEXT)
        return self


def _symbols(text: str, font: str | None) -> str:
    text = re.sub(r"\\u(-?\d+) ?(?:\\'..|[^\\])?", lambda code: chr(int(code[1]) % 0x10000), re.sub("[\r\n]", "", text))
    text = re.sub(r"\\'(..)|\\(.)", lambda code: code[2] or chr(int(code[1], 16)), text)
    units = memoryview(as_shown(text, font).encode("utf-16", "surrogatepass")[2:]).cast("h")
    return "{\\uc0" + "".join(f"\\u{unit} " for unit in units) + "}"


def _shown(text: str, state: _State, file: File) -> str:
    if state.is_unread:
        file.tell("page headers, footers and comments cannot be read. Save it as DOCX to include them.")
        return text
    if state.is_hidden:
        file.tell(HIDDEN_TEXT)
        return ""
    if state.is_deleted or state.is_inserted:
        file.tell(TRACKED_CHANGES)
    text = _symbols(text, state.font) if state.font else text
    for mark in filter(None, (state.script, "del" * state.is_deleted, "ins" * state.is_inserted)):
        text = f"<{mark}>{text}</{mark}>"
    return text


def _tick_box(source: str, at: int) -> str:
    """What the field that starts here shows, if it is a tick box. A result of 25 means the default."""
    if not (field := _TICK_BOX.match(source, at)):
        return ""
    is_ticked = re.search(r"\\ffres1\b", field[0]) or ("\\ffres0" not in field[0] and "\\ffdefres1" in field[0])
    return _symbols(TICKED if is_ticked else UNTICKED, None)


def _rewritten(source: str, file: File) -> Iterator[str]:
    table = source[max(0, source.find("\\fonttbl")) :][:200_000]
    # The first mention of a number is its definition.
    names = {number: name.strip() for number, name in reversed(_FONT.findall(table))}
    fonts, states, at = {number: name for number, name in names.items() if is_symbol_font(name)}, [_State()], 0
    while token := _TOKEN.match(source, at):
        piece, word, at = token[0], token["word"], token.end()
        if piece == "{":
            piece = (_tick_box(source, at + 6) if source.startswith("\\field", at) else "") + piece
            states.append(states[-1])
        elif piece == "}" and states[1:]:
            states.pop()
        elif word == "bin":  # Raw bytes follow, which only a picture has.
            piece, at = "", at + max(0, int(token["number"] or 0))
        elif word:
            states[-1] = states[-1].after(word, token["number"], fonts)
        elif token["text"] and not piece.isspace():
            piece = _shown(piece, states[-1], file) if states[-1].is_text else piece[:10_000]
        yield piece
    if states[1:]:
        raise damaged(file.name, "it is cut short")


def read(file: File) -> str:
    source = file.data[file.data.index(b"{\\rtf") :].decode("latin-1")
    check_tags(source.count("\\") - source.count("\\'") + source.count("{"), file.name, _MAX_TAGS)
    return as_markdown(file, "".join(_rewritten(source, file)).encode("latin-1"), "rtf")
