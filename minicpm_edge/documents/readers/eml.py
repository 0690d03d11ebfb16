"""A saved mail: its headers and its text. Attachments are named, and not read."""

import email.policy
from collections.abc import Iterator
from contextlib import suppress
from email.message import EmailMessage
from typing import cast

from minicpm_edge.documents.file import File
from minicpm_edge.documents.limits import joined
from minicpm_edge.documents.readers import html
from minicpm_edge.errors import InputError
from minicpm_edge.files.text import NAME_THE_ENCODING, decode

_HEADERS = ("From", "To", "Cc", "Date", "Subject")
# Mail programs name these encodings, and then use the larger ones that contain them.
_SUPERSETS = {"gb2312": "gb18030", "gbk": "gb18030", "iso-8859-1": "cp1252", "shift_jis": "cp932", "euc-kr": "cp949"}


def _text(part: EmailMessage, file: File) -> str:
    data, named = part.get_payload(decode=True), part.get_content_charset("utf-8")
    assert isinstance(data, bytes)
    with suppress(InputError, LookupError):
        return decode(data, file.name, _SUPERSETS.get(named, named))
    return decode(data, file.name, file.encoding, NAME_THE_ENCODING)


def _parts(part: EmailMessage, file: File) -> Iterator[str]:
    kind = part.get_content_type()
    inner = cast(list[EmailMessage], part.get_payload()) if part.is_multipart() else []
    if kind == "multipart/alternative":
        # They say the same, and a mail program shows the last that it can.
        readable = [each for each in inner if each.is_multipart() or each.get_content_subtype() in ("plain", "html")]
        yield from _parts(readable[-1], file) if readable else ()
    elif kind == "message/rfc822":
        yield from ("[Forwarded message]", *_message(inner[0], file))
    elif inner:
        yield from (text for each in inner for text in _parts(each, file))
    elif kind in ("text/plain", "text/html") and not part.is_attachment():
        yield (html.as_markdown(_text(part, file), file) if kind == "text/html" else _text(part, file)).strip()
    else:
        name = " ".join((part.get_filename() or kind).split())
        file.tell(f"the attachment {name} was not read. Save it, and pass it as a file.")
        yield f"[Attachment, not read: {name}]"


def _message(message: EmailMessage, file: File) -> Iterator[str]:
    yield "\n".join(f"{name}: {' '.join(value.split())}" for name in _HEADERS for value in message.get_all(name, []))
    yield from _parts(message, file)


def read(file: File) -> str:
    message = email.message_from_bytes(file.data.removeprefix(b"\xef\xbb\xbf").lstrip(), policy=email.policy.default)
    return joined((f"{text}\n" for text in _message(message, file) if text), file.name)
