"""A PDF's pages as text."""

import base64
import math
import re
import threading
import zlib
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from itertools import groupby

import pypdfium2
from pypdfium2 import raw

from minicpm_edge.documents.layout import TextRun, laid_out
from minicpm_edge.documents.limits import (
    MAX_CHARACTERS,
    MAX_MARKUP_BYTES,
    damaged,
    locked,
    too_much_text,
    unpacks_too_far,
)
from minicpm_edge.errors import InputError

_PDFIUM = threading.Lock()  # It is not thread-safe.
_STREAM = re.compile(rb">>\s*stream\r?\n")
_MAX_STREAM_BYTES, _MAX_PICTURE_BYTES, _MAX_ALL_BYTES = 2 * MAX_MARKUP_BYTES, 500_000_000, 500_000_000
# A scan often has a page number or a stamp as text.
_LEAST_CHARACTERS = 20
# In radians. Italics lean by less.
_MOST_LEAN = 0.5


def _inflated_size(packed: bytes, layers: int, limit: int) -> int:
    """It gives up just past the limit, and holds little but what is itself packed."""
    inflater, size, inner = zlib.decompressobj(), 0, []
    with suppress(zlib.error):
        while size <= limit and (chunk := inflater.decompress(packed, 1 << 22)):
            size, packed = size + len(chunk), inflater.unconsumed_tail
            inner += [chunk] if layers > 1 else []
    return _inflated_size(b"".join(inner), layers - 1, limit) if inner and size <= limit else size


def _check_streams(data: bytes, name: str) -> None:
    """pdfium would inflate a stream whole, however large."""
    total, end = 0, 0
    while start := _STREAM.search(data, end):
        entries = data[end : start.start()].rpartition(b" obj")[2]
        if (end := data.find(b"endstream", start.end())) < 0:
            return
        packed, is_picture = data[start.end() : end], re.search(rb"/Subtype\s*/Image|/Type\s*/EmbeddedFile", entries)
        if not is_picture and re.search(rb"/ASCII85|/A85", entries) and len(packed) < MAX_MARKUP_BYTES:
            with suppress(ValueError):
                packed = base64.a85decode(packed.partition(b"~>")[0])
        limit = _MAX_PICTURE_BYTES if is_picture else min(_MAX_STREAM_BYTES, _MAX_ALL_BYTES - total)
        if (size := _inflated_size(packed, min(entries.count(b"/Fl"), 10), limit)) > limit:
            raise unpacks_too_far(name, _MAX_STREAM_BYTES if limit == _MAX_STREAM_BYTES else _MAX_ALL_BYTES)
        total += 0 if is_picture else size


def _opened(data: bytes, name: str) -> pypdfium2.PdfDocument:
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as cause:
        if cause.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise locked(name) from None
        raise damaged(name, "it is not a whole PDF") from None
    document.init_forms()
    return document


def _chosen(pages: str | None, count: int, name: str) -> list[int]:
    numbers = set[int]()
    for span in (pages or "1-").split(","):
        first, dash, last = span.partition("-")
        start, end = int(first), int(last or (count if dash else first))
        if not 1 <= start <= end <= count:
            raise InputError(
                f"{name} has pages 1 to {count}, and no {span}. Name some of those, as in {name}:1-{count}."
            )
        numbers.update(range(start, end + 1))
    return sorted(numbers)


def _spans(numbers: Iterable[int]) -> str:
    spans = ([number for _, number in span] for _, span in groupby(enumerate(numbers), lambda at: at[1] - at[0]))
    return ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def _as_shown(character: str, box: raw.FS_RECTF, quarter_turns: int) -> TextRun:
    """A wide table's page is often stored on its side."""
    left, bottom, right, top = box.left, box.bottom, box.right, box.top
    for _ in range(quarter_turns):
        left, bottom, right, top = bottom, -right, top, -left
    return TextRun(character, left, right, (top + bottom) / 2, top - bottom)


def _page_text(page: pypdfium2.PdfPage) -> str:
    """pdfium's own lines follow the order of drawing, and may glue one cell's digits to the next's."""
    runs, characters, quarter_turns = list[TextRun](), page.get_textpage(), page.get_rotation() // 90
    turned, is_turned, box, handle = "", False, raw.FS_RECTF(), characters.raw
    for at in range(characters.count_chars()):
        code = raw.FPDFText_GetUnicode(handle, at)
        character = "-" if code in (2, 0xFFFE) else chr(code or 0xFFFD)  # a hyphen at a line's end
        if character.isspace():
            if is_turned:
                turned += character.replace("\r", "")
            elif runs and character not in "\r\n":
                runs[-1].text += " "
            continue
        raw.FPDFText_GetLooseCharBox(handle, at, box)
        run = _as_shown(character, box, quarter_turns)
        if not (runs and not is_turned and runs[-1].extend(run)):
            angle = raw.FPDFText_GetCharAngle(handle, at) + quarter_turns * math.pi / 2
            if is_turned := math.cos(angle) < math.cos(_MOST_LEAN):
                turned += character
            else:
                runs.append(run)
    return f"{laid_out(runs)}\n{turned}".strip("\n")


def _with_forms(document: pypdfium2.PdfDocument, number: int) -> pypdfium2.PdfPage:
    """What was typed into a form, or onto a page, is no part of the page until it is flattened."""
    with closing(document[number - 1]) as page:
        if raw.FPDFPage_GetAnnotCount(page):
            raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)
    return document[number - 1]


def read(data: bytes, name: str, pages: str | None, tell: Callable[[str], object]) -> str:
    _check_streams(data, name)
    texts, scans, size = [], [], 0
    with _PDFIUM, closing(_opened(data, name)) as document:
        numbers = _chosen(pages, len(document), name)
        for number in numbers:  # Counting is many times quicker than reading.
            with closing(document[number - 1]) as page:
                if (size := size + page.get_textpage().count_chars()) > MAX_CHARACTERS:
                    raise too_much_text(name, f"Take some of its pages, as in {name}:1-{max(1, number // 40)}.")
        for number in numbers:
            with closing(_with_forms(document, number)) as page:
                text = _page_text(page)
                if len(text) < _LEAST_CHARACTERS and any(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE] if text else None)):
                    scans.append(number)
                    text = f"[A picture, which cannot be read] {text}".strip()
                texts.append(f"[Page {number}]\n{text}" if len(document) > 1 and text else text)
    if scans == numbers or not any(texts):
        raise InputError(f"{name} is a scan, or blank: it has no text. Run OCR on it first, as with ocrmypdf.")
    if scans:
        tell(f"{name} has scanned pages, whose text cannot be read: {_spans(scans)}. Run OCR on it to include them.")
    return "\n\n".join(filter(None, texts))
