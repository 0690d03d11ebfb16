"""Word's documents, through HTML."""

import re
import zipfile
from xml.etree import ElementTree

import mammoth

from minicpm_edge.documents.html import as_markdown
from minicpm_edge.documents.limits import MAX_MARKUP_BYTES, without_pictures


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
    archive = without_pictures(data, name, MAX_MARKUP_BYTES)
    unread = mammoth.images.img_element(lambda image: {})
    converted = mammoth.convert_to_html(
        archive, convert_image=unread, style_map="comment-reference => sup", include_embedded_style_map=False
    )
    return "\n\n".join([as_markdown(converted.value, name).strip("\n"), *_margins(zipfile.ZipFile(archive))])
