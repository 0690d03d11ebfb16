"""Excel's old binary format. Microsoft's [MS-XLS] describes it."""

import struct
from io import BytesIO

import olefile

from minicpm_edge.documents.file import File
from minicpm_edge.documents.office.markdown import as_markdown
from minicpm_edge.documents.office.number_formats import REGIONAL_DATES

_CELL_STYLE, _PASSWORD, _END = 0xE0, 0x2F, 0x0A


def _with_known_dates(data: bytes) -> bytes:
    """A copy in which East Asian date formats, which anydoc would show as plain numbers, are the usual ones."""
    with olefile.OleFileIO(copy := BytesIO(data), write_mode=True) as container:
        name = "Workbook" if container.exists("Workbook") else "Book"
        book, at, kind = bytearray(container.openstream(name).read()), 0, 0
        while at + 8 <= len(book) and kind not in (_PASSWORD, _END):
            kind, size, _, number_format = struct.unpack_from("<4H", book, at)
            if kind == _CELL_STYLE and number_format in REGIONAL_DATES:
                struct.pack_into("<H", book, at + 6, REGIONAL_DATES[number_format])
            at += 4 + size
        container.write_stream(name, bytes(book))
        return copy.getvalue()


def read(file: File) -> str:
    return as_markdown(file, _with_known_dates(file.data), "xlsx")
