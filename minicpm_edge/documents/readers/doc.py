"""Word's old binary format. Microsoft's [MS-DOC] describes it.

anydoc knows only bold, italic and struck text. So in a copy of the file, hidden and deleted text become struck, and
raised text becomes italic. Each keeps its place in the file, so nothing moves.
"""

import re
import struct
from collections.abc import Iterator
from io import BytesIO

import olefile

from minicpm_edge.documents.file import File
from minicpm_edge.documents.office.markdown import as_markdown
from minicpm_edge.documents.symbols import is_symbol_font

_DELETED, _HIDDEN, _ITALIC, _STRUCK = 0x0800, 0x083C, 0x0836, 0x0837
_SCRIPT, _POSITION, _FONT, _SYMBOL = 0x2A48, 0x4845, 0x4A4F, 0x6A09
# By a property's top three bits. None means that its first byte gives the size.
_OPERAND_BYTES = (1, 1, 2, 4, 2, 2, None, 3)
_PAGE, _WORD_97, _ENCRYPTED = 512, 0xC1, 0x100
# A header that is this short holds only paragraph marks.
_EMPTY_HEADERS = 20


def _properties(document: bytearray, table: bytes) -> Iterator[int]:
    """The offset of each character property in the document's stream."""
    start, size = struct.unpack_from("<II", document, 0xFA)
    count = (size - 4) // 8
    for number in set(struct.unpack_from(f"<{count}I", table, start + 4 * (count + 1))):
        page = (number & 0x3FFFFF) * _PAGE
        runs = document[page + _PAGE - 1]
        for offset in set(document[page + 4 * runs + 4 : page + 5 * runs + 4]) - {0}:
            at = page + 2 * offset + 1
            end = at + document[at - 1]
            while at + 2 < end:
                yield at
                at += 2 + (_OPERAND_BYTES[document[at + 1] >> 5] or 1 + document[at + 2])


def _fonts(document: bytearray, table: bytes) -> Iterator[str]:
    start, size = struct.unpack_from("<II", document, 0x112)
    at = start + 4
    while at < start + size:
        yield table[at + 40 : at + 1 + table[at]].decode("utf-16-le", "replace").partition("\0")[0]
        at += 1 + table[at]


def _rewritten(file: File) -> bytes:
    with olefile.OleFileIO(copy := BytesIO(file.data), write_mode=True) as container:
        document = bytearray(container.openstream("WordDocument").read())
        version, flags = struct.unpack_from("<H6xH", document, 2)
        if version < _WORD_97 or flags & _ENCRYPTED:
            return file.data
        headers, comments = struct.unpack_from("<I4xI", document, 0x54)
        if headers > _EMPTY_HEADERS or comments:
            file.tell("page headers, footers and comments cannot be read. Save it as DOCX to include them.")
        table = container.openstream("1Table" if flags & 0x200 else "0Table").read()
        symbol_fonts = {index for index, font in enumerate(_fonts(document, table)) if is_symbol_font(font)}
        for at in _properties(document, table):
            kind, value = struct.unpack_from("<HB", document, at)
            if kind in (_DELETED, _HIDDEN) and value & 1:
                file.tell("hidden text and tracked deletions are marked as struck out.")
                struct.pack_into("<HB", document, at, _STRUCK, 1)
            elif kind == _SCRIPT and value == 1:
                struct.pack_into("<HB", document, at, _ITALIC, 1)
            elif kind == _POSITION and 4 <= value < 128:
                file.tell("text that is moved up, as a power may be, is read as level. Save it as DOCX to keep that.")
            elif kind == _SYMBOL or (kind == _FONT and value in symbol_fonts):
                file.tell("symbols, such as ticks or µ, may be read as letters. Save it as DOCX to keep them.")
        container.write_stream("WordDocument", bytes(document))
        return copy.getvalue()


def read(file: File) -> str:
    # Real italics hardly ever begin in the middle of a word or a number.
    return re.sub(
        r"(?<=[0-9A-Za-z)])\*([^*\s]{1,12})\*(?!\w)", r"<sup>\1</sup>", as_markdown(file, _rewritten(file), "doc")
    )
