"""Checks a GGUF's header. The `gguf` package trusts each length in it, and could read the weights as one huge list."""

import os
import struct
from typing import BinaryIO

_STRING = 8  # The one other type that has no size is a list.
_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
# Several times what the largest vocabularies and models have.
_MAX_ENTRIES, _MAX_ITEMS, _MAX_NAME, _MAX_TEXT, _MAX_DIMENSIONS = 100_000, 3_000_000, 1000, 50_000_000, 4


class _Walker:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._items = file, 0

    def number(self, code: str, most: int = 2**64, least: int = 0) -> int:
        if len(data := self._file.read(size := struct.calcsize(code))) < size:
            raise ValueError("it ends inside its header")
        if not least <= (value := int(struct.unpack(code, data)[0])) <= most:
            raise ValueError(f"its header has an impossible number at byte {self._file.tell() - size:,}")
        return value

    def skip(self, size: int) -> None:
        self._file.seek(size, os.SEEK_CUR)

    def name(self) -> None:
        self.skip(self.number("<Q", _MAX_NAME, least=1))

    def value(self, kind: int, count: int = 1) -> None:
        if kind in _SIZES:
            self.skip(count * _SIZES[kind])
        for _ in range(0 if kind in _SIZES else count):
            if kind == _STRING:
                self.skip(self.number("<Q", _MAX_TEXT))
            else:
                inner, items = self.number("<I", max(_SIZES)), self.number("<Q", _MAX_ITEMS - self._items)
                self._items += items
                self.value(inner, items)


def check_header(file: BinaryIO) -> None:
    """Raises ValueError unless the lengths lead from the start to the last tensor's entry."""
    header = _Walker(file)
    if file.read(4) != b"GGUF":
        raise ValueError("it does not start as a GGUF does")
    if header.number("<I") > 0xFFFF:
        raise ValueError("it is big-endian, and only the usual little-endian files are read")
    tensors, entries = header.number("<Q", _MAX_ENTRIES), header.number("<Q", _MAX_ENTRIES)
    for _ in range(entries):
        header.name()
        header.value(header.number("<I", max(_SIZES)))
    for _ in range(tensors):
        header.name()
        header.skip(8 * header.number("<I", _MAX_DIMENSIONS, least=1) + 4)
        header.number("<Q")
