"""The limit on what a PDF may unpack to."""

import base64
import re
import zlib
from contextlib import suppress

from minicpm_edge.documents.limits import MAX_MARKUP_BYTES, unpacks_too_far

_STREAM = re.compile(rb">>\s*stream\r?\n")
_MAX_STREAM_BYTES, _MAX_PICTURE_BYTES, _MAX_ALL_BYTES = 2 * MAX_MARKUP_BYTES, 500_000_000, 500_000_000


def _inflated_size(packed: bytes, layers: int, limit: int) -> int:
    """It gives up just past the limit, and holds little but what is itself packed."""
    inflater, size, inner = zlib.decompressobj(), 0, []
    with suppress(zlib.error):
        while size <= limit and (chunk := inflater.decompress(packed, 1 << 22)):
            size, packed = size + len(chunk), inflater.unconsumed_tail
            inner += [chunk] if layers > 1 else []
    return _inflated_size(b"".join(inner), layers - 1, limit) if inner and size <= limit else size


def check_streams(data: bytes, name: str) -> None:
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
