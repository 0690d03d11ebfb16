"""Parses a document with anydoc, and writes it as Markdown.

anydoc's own Markdown escapes the text, and puts a dash before a clause's label, so we write from its document model.
Only `to_document` is called, which cannot reach the network.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

import anydoc

from minicpm_edge.documents.file import File
from minicpm_edge.documents.limits import damaged, joined, locked
from minicpm_edge.documents.office.numerals import numeral
from minicpm_edge.documents.symbols import TICKED, UNTICKED
from minicpm_edge.errors import InputError

_NUMERALS = {
    "lower_alpha": "lowerLetter",
    "upper_alpha": "upperLetter",
    "lower_roman": "lowerRoman",
    "upper_roman": "upperRoman",
}
# anydoc has no style for these, so the readers put the tags into the text, one piece at a time.
_SPLIT_MARK = re.compile(r"</(sup|sub|ins|del)><\1>")


def parse(file: File, data: bytes, kind: anydoc.Format | None) -> anydoc.Document:
    try:
        return anydoc.to_document(data, kind)
    except anydoc.EncryptedError:
        raise locked(file.name) from None
    except anydoc.ResourceLimitError as cause:
        raise InputError(f"{file.name} is too large to be read ({cause}). Save a part of it.") from None
    except BaseException as cause:
        if type(cause).__name__ == "PanicException":  # Rust's, which is no `Exception` and cannot be imported.
            raise damaged(file.name, cause) from None
        raise


def table_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _emphasis(inline: anydoc.Inline) -> str:
    style = inline.style
    return "~~" * style.strike + "**" * style.bold + "*" * style.italic if style else ""


class _Writer:
    def __init__(self, file: File) -> None:
        self._file = file
        self.notes: dict[str | None, int] = {}  # numbered in the order in which the text refers to them

    def _inline(self, inline: anydoc.Inline) -> str:
        match inline.kind:
            case "link":
                text, target = self._text(inline.content), inline.target.value if inline.target else ""
                is_worth_showing = re.match("https?:|mailto:", target) and text.strip() not in target
                return f"[{text}]({target})" if is_worth_showing else text
            case "image":
                self._file.tell("pictures and embedded objects cannot be read. Each is marked [image].")
                return f"[image: {inline.alt}]" if inline.alt else "[image]"
            case "note_ref":
                return f"[^{self.notes.setdefault(inline.note_id, len(self.notes) + 1)}]"
            case "line_break":
                return "\n"
            case "math":
                return f"${inline.text}$"
            case "checkbox":
                return TICKED if inline.checked else UNTICKED
        return inline.text or ""

    def _text(self, inlines: list[anydoc.Inline] | None) -> str:
        pieces = []
        for marks, alike in groupby((each for each in inlines or () if each.kind != "anchor"), _emphasis):
            text = "".join(map(self._inline, alike))
            pieces.append(text.replace(core, f"{marks}{core}{marks[::-1]}", 1) if (core := text.strip()) else text)
        return _SPLIT_MARK.sub("", _SPLIT_MARK.sub("", "".join(pieces))).rstrip()  # Marks nest two deep.

    def _list(self, items: anydoc.List) -> Iterator[str]:
        for number, item in enumerate(items.items, start=items.start):
            usual = "-" if items.marker == "bullet" else f"{numeral(number, _NUMERALS.get(items.marker))}."
            if text := "\n".join(self.blocks(item.blocks)):
                yield f"{item.marker_label or usual} {text}".replace("\n", "\n  ")

    def _table(self, table: anydoc.Table) -> Iterator[str]:
        """A merged cell's text stands in its first place, and the places that it covers are empty."""
        rows = ([list(self.blocks(slot.cell.blocks)) if slot.cell else [] for slot in row] for row in table.grid)
        width = max(map(len, table.grid), default=0)
        for number, cells in enumerate(filter(any, rows)):
            if width == 1 and len(table.grid) == 1:  # It is only a frame round some paragraphs.
                yield "\n\n".join(cells[0])
                continue
            texts = ["\n".join(cell).strip().replace("\n", "<br>") for cell in cells]
            yield table_row(texts + [""] * (width - len(texts)))
            if number == 0:
                yield table_row(["---"] * width)

    def _block(self, block: anydoc.Block) -> str:
        if block.list:
            return "\n".join(self._list(block.list))
        if block.table:
            return joined(self._table(block.table), self._file.name)
        if block.blocks:
            return "\n".join(f"> {text}".replace("\n", "\n> ") for text in self.blocks(block.blocks))
        if block.text:
            return f"$${block.text}$$" if block.kind == "math" else f"```\n{block.text}\n```"
        text = self._text(block.content)
        return f"{'#' * block.level} {text.strip()}" if block.level and text else text

    def blocks(self, blocks: list[anydoc.Block]) -> Iterator[str]:
        return filter(None, map(self._block, blocks))


def as_markdown(file: File, data: bytes, kind: anydoc.Format | None, *after: str) -> str:
    """`data` is the file as its reader has prepared it. `after` are paragraphs to add at the end."""
    document, writer = parse(file, data, kind), _Writer(file)
    body = joined((f"{text}\n" for text in writer.blocks(document.blocks)), file.name).rstrip("\n")
    # A note that is referred to only from hidden text is not seen either.
    shown = sorted((note for note in document.notes if note.id in writer.notes), key=lambda note: writer.notes[note.id])
    notes = [f"[^{writer.notes[note.id]}]: {' '.join(writer.blocks(note.blocks)).strip()}" for note in shown]
    return "\n\n".join([body, *notes, *dict.fromkeys(after)])
