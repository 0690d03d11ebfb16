"""Which format a file has, and its text."""

import os
import zipfile
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO

from minicpm_edge.documents.limits import (
    MAX_CHARACTERS,
    MAX_FILE_BYTES,
    MAX_MARKUP_BYTES,
    damaged,
    locked,
    parsing,
    too_much_text,
)
from minicpm_edge.errors import InputError
from minicpm_edge.files.text import MAX_TEXT_BYTES, NAME_THE_ENCODING, check_size, decode
from minicpm_edge.text.values import valid_text

_OFFICE = {"word/document": "docx", "xl/workbook": "xlsx"}
_ZIP, _OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_LIMITS = {"text": MAX_TEXT_BYTES, "html": MAX_MARKUP_BYTES // 3}
DOCUMENTS = (".pdf", ".docx", ".xlsx", ".rtf", ".html", ".htm", ".xhtml", ".doc", ".xls")
# We know that these hold text, and cannot get at it.
_OTHERS = (".doc", ".xls", ".ppt", ".pptx", ".odt", ".ods", ".odp", ".pages", ".numbers", ".key", ".epub")


def suffix_of(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def most_bytes(path: str) -> int:
    """A pipe, or a file with no suffix, may be a document too."""
    is_text = suffix_of(path) not in ("", *DOCUMENTS, *_OTHERS)
    return MAX_TEXT_BYTES if is_text or not os.path.isfile(path) else MAX_FILE_BYTES


def format_of(data: bytes, name: str) -> str:
    """It goes by the file's first bytes if those tell, because a name may be wrong."""
    suffix = suffix_of(name)
    if (data.startswith(b"%PDF-") and b"endobj" in data) or (suffix == ".pdf" and b"%PDF-" in data[:1024]):
        return "pdf"
    if data[:20].lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{\\rtf"):
        return "rtf"
    if data.startswith(_OLD_OFFICE) and "EncryptedPackage".encode("utf-16-le") in data:
        raise locked(name)
    if data.startswith(_ZIP):
        with suppress(zipfile.BadZipFile, ValueError, NotImplementedError):
            parts = zipfile.ZipFile(BytesIO(data)).namelist()
            if found := [kind for start, kind in _OFFICE.items() if any(part.startswith(start) for part in parts)]:
                return found[0]
    if data.startswith(_OLD_OFFICE) or (data.startswith(_ZIP) and suffix in _OTHERS):
        raise InputError(f"{name} has a format that cannot be read. Save it as PDF, DOCX or XLSX.")
    if suffix in (".pdf", ".docx", ".xlsx"):
        raise damaged(name, f"it is not a whole {suffix[1:].upper()} file")
    return "html" if suffix in (".html", ".htm", ".xhtml") else "text"


def _converted(data: bytes, name: str, kind: str, encoding: str | None, tell: Callable[[str], object]) -> str:
    if kind == "docx":
        from minicpm_edge.documents import docx

        return docx.read(data, name)
    if kind == "xlsx":
        from minicpm_edge.documents import xlsx

        return xlsx.read(data, name)
    source = decode(data, name, encoding, NAME_THE_ENCODING)
    if kind == "html":
        from minicpm_edge.documents import html

        return html.as_markdown(source, name)
    if kind == "rtf":
        from minicpm_edge.documents import rtf

        return rtf.read(source, name, tell)
    return source


def text_of(data: bytes, name: str, encoding: str | None, pages: str | None, tell: Callable[[str], object]) -> str:
    """`tell` is called with a notice for each part that could not be read."""
    kind = format_of(data, name)
    check_size(len(data), name, _LIMITS.get(kind, MAX_FILE_BYTES))
    if pages and kind != "pdf":
        raise InputError(f"{name} is not a PDF, so it has no pages to choose. Leave out :{pages}.")
    with parsing(name):
        if kind == "pdf":
            from minicpm_edge.documents import pdf

            text = pdf.read(data, name, pages, tell)
        else:
            text = _converted(data, name, kind, encoding, tell)
    if len(text) > MAX_CHARACTERS:
        raise too_much_text(name)
    if kind != "text" and not text.replace("[image]", "").strip():
        raise InputError(f"{name} has no text: it is empty, or a scan or a script. Pass a copy that has its text.")
    return valid_text(text).lstrip("\n").rstrip()
