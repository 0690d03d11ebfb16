"""A PDF's pages as text."""

import threading
from collections.abc import Iterable
from contextlib import closing
from itertools import groupby

import pypdfium2
from pypdfium2 import raw

from minicpm_edge.documents.file import HIDDEN_TEXT, File
from minicpm_edge.documents.layout.columns import regions_of
from minicpm_edge.documents.layout.page import Page
from minicpm_edge.documents.layout.runs import tidied
from minicpm_edge.documents.layout.streams import check_streams
from minicpm_edge.documents.layout.tables import Tables
from minicpm_edge.documents.limits import MAX_CHARACTERS, damaged, locked, too_much_text
from minicpm_edge.errors import InputError

_PDFIUM = threading.Lock()  # It is not thread-safe.
# A scan often has a page number as text. One with a stamp or a printed header may have some hundred characters.
_LEAST_CHARACTERS, _MOST_IN_A_STAMP = 20, 300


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


def _text_of(page: Page, tables: Tables) -> str:
    runs, watermarks = tidied(page.runs) if page.runs else ([], [])
    lines = [line for rows in regions_of(runs) for line in tables.lines(rows)]
    return "\n".join([*lines, *(run.text for run in watermarks), page.turned]).strip("\n")


def _is_scan(page: Page, text: str) -> bool:
    if len(text) < _LEAST_CHARACTERS:
        return bool(page.pictured if text else page.has_objects)
    return len(text) < _MOST_IN_A_STAMP and page.pictured > 0.5 and not page.has_ocr


def read(file: File) -> str:
    check_streams(file.data, name := file.name)
    texts, scans, size, tables, has_text = [], [], 0, Tables(), False
    with _PDFIUM, closing(_opened(file.data, name)) as document:
        numbers = _chosen(file.pages, len(document), name)
        for number in numbers:  # Counting is many times quicker than reading.
            with closing(document[number - 1]) as counted:
                if (size := size + counted.get_textpage().count_chars()) > MAX_CHARACTERS:
                    raise too_much_text(name, f"Take some of its pages, as in {name}:1-{max(1, number // 40)}.")
        for number in numbers:
            text = _text_of(page := Page(document, number - 1), tables)
            if page.has_hidden_text:
                file.tell(HIDDEN_TEXT)
            has_text |= len(text) >= (_LEAST_CHARACTERS if (is_scan := _is_scan(page, text)) else 1)
            if is_scan:
                scans.append(number)
                text = f"[A picture, which cannot be read] {text}".strip()
            texts.append(f"[Page {number}]\n{text}" if len(document) > 1 and text else text)
    if not has_text:
        raise InputError(f"{name} is a scan, or blank: it has no text. Run OCR on it first, as with ocrmypdf.")
    if scans:
        file.tell(f"these pages are scans or pictures, which cannot be read: {_spans(scans)}. Run OCR to include them.")
    return "\n\n".join(filter(None, texts))
