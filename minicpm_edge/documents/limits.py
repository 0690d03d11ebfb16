"""How much a document may be, on the disk and unpacked."""

import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BytesIO

from minicpm_edge.errors import InputError
from minicpm_edge.files.sizes import human_size
from minicpm_edge.files.text import MAX_TEXT_BYTES

MAX_FILE_BYTES = 200_000_000
# Parsed, markup takes many times its size in memory.
MAX_MARKUP_BYTES = 30_000_000
MAX_CHARACTERS = MAX_TEXT_BYTES
_PICTURES = ("/media/", "/embeddings/", "/fonts/")


def too_much_text(name: str, way_out: str = "Pass a part of it.") -> InputError:
    return InputError(f"{name} has more than the limit of {MAX_CHARACTERS:,} characters. {way_out}")


def unpacks_too_far(name: str, limit: int) -> InputError:
    return InputError(f"{name} unpacks to more than the limit of {human_size(limit)}. Save a part of it.")


def check_tags(count: int, name: str, limit: int) -> None:
    """A parser's time depends on the number of tags, and not on the bytes."""
    if count > limit:
        raise InputError(f"{name} has more than the limit of {limit:,} tags. Save a part of it, or its plain text.")


def locked(name: str) -> InputError:
    return InputError(f"{name} is locked with a password. Open it, and save a copy that has none.")


def damaged(name: str, reason: object) -> InputError:
    return InputError(f"{name} is damaged ({str(reason)[:100]}). Save or download it again.")


def joined(lines: Iterable[str], name: str) -> str:
    """Joins pieces of text. It stops at the limit, without computing the rest."""
    kept, size = [], 0
    for line in lines:
        if (size := size + len(line) + 1) > MAX_CHARACTERS:
            raise too_much_text(name)
        kept.append(line)
    return "\n".join(kept)


@contextmanager
def parsing(name: str) -> Iterator[None]:
    """On a damaged file, a parser may raise any exception."""
    try:
        yield
    except (InputError, ImportError):
        raise
    except RecursionError:
        raise InputError(f"{name} is nested too deeply to be read. Save it as plain text.") from None
    except Exception as cause:
        raise damaged(name, str(cause) or type(cause).__name__) from None


def without_pictures(data: bytes, name: str, limit: int, most_tags: int) -> BytesIO:
    """Unpacks an Office file's archive in small steps, because the sizes that it states may be false."""
    unpacked, tags = BytesIO(), 0
    with zipfile.ZipFile(BytesIO(data)) as source, zipfile.ZipFile(unpacked, "w") as copy:
        parts = {part.filename: part for part in source.infolist()}
        wanted = {path for path in parts if not any(folder in path for folder in _PICTURES)}
        if sum(parts[path].file_size for path in wanted) > limit:
            raise unpacks_too_far(name, limit)
        for path, part in parts.items():
            with source.open(part) as packed, copy.open(path, "w") as plain:
                while path in wanted and (chunk := packed.read(1 << 20)):
                    if b"<!ENTITY" in chunk.replace(b"\0", b"") and path.endswith((".xml", ".rels")):
                        raise damaged(name, "it defines XML entities, which could unpack without end")
                    check_tags(tags := tags + chunk.count(b"<"), name, most_tags)
                    plain.write(chunk)
    return unpacked
