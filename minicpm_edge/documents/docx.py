"""Word's documents, through HTML."""

import re
import zipfile
from xml.etree import ElementTree

import mammoth

from minicpm_edge.documents.html import as_markdown
from minicpm_edge.documents.limits import MAX_CHARACTERS, MAX_MARKUP_BYTES, too_much_text, without_pictures

_MAX_TAGS = 1_000_000
_TEXT = re.compile(rb"<w:t(?: [^<>]{0,40})?>([^<]*)")


def _margins(archive: zipfile.ZipFile) -> list[str]:
    """mammoth passes over headers and footers, where a letter has its sender."""
    found = []
    for path in sorted(archive.namelist()):
        if kind := re.fullmatch(r"word/(header|footer)\d*\.xml", path):
            paragraphs = ElementTree.fromstring(archive.read(path)).iterfind(".//{*}p")
            text = " ".join("".join(run.text or "" for run in each.iterfind(".//{*}t")) for each in paragraphs)
            found += [f"[Page {kind[1]}: {text.strip()}]"] if text.strip() else []
    return list(dict.fromkeys(found))


def read(data: bytes, name: str) -> str:
    archive = without_pictures(data, name, MAX_MARKUP_BYTES, _MAX_TAGS)
    if sum(len(text.decode(errors="ignore")) for text in _TEXT.findall(archive.getbuffer())) > MAX_CHARACTERS:
        raise too_much_text(name)  # Parsing would take many seconds to tell.
    unread = mammoth.images.img_element(lambda image: {})
    converted = mammoth.convert_to_html(
        archive, convert_image=unread, style_map="comment-reference => sup", include_embedded_style_map=False
    )
    return "\n\n".join([as_markdown(converted.value, name).strip("\n"), *_margins(zipfile.ZipFile(archive))])
