"""Electronic books."""

import re

from minicpm_edge.documents.file import File
from minicpm_edge.documents.office.archives import Archive
from minicpm_edge.documents.office.markdown import as_markdown
from minicpm_edge.errors import InputError

_CHAPTER = r"(?i).*\.x?html?"
_RAISED = re.compile(rb"vertical-align:\s*super|(?<![\w-])top:\s*-")


def read(file: File) -> str:
    archive = Archive(file)
    # Fonts are often listed as encrypted too, which does no harm.
    encrypted = archive.xml("META-INF/encryption.xml").iterfind(".//{*}CipherReference")
    if any(re.fullmatch(_CHAPTER, each.get("URI", "")) for each in encrypted):
        raise InputError(f"{file.name} is copy-protected. Pass a copy that has no DRM.")
    styles = b"".join(archive[path] for path in archive.paths(r"(?i).*\.css"))
    raised = {name for name, rule in re.findall(rb"\.([\w-]+)\s*\{([^{}]*)", styles) if _RAISED.search(rule)}

    def marked(span: re.Match[bytes]) -> bytes:
        return b"<sup>%s</sup>" % span[2] if raised.intersection(span[1].split()) else span[0]

    for path in archive.paths(_CHAPTER):
        chapter = re.sub(rb'<span class="([^"<>]*)">([^<]*)</span>', marked, archive[path])
        # anydoc would turn 10² into 102, so these tags become text.
        archive[path] = re.sub(rb"<(/?su[pb])(?:\s[^<>]*)?(?<!/)>", rb"&lt;\1&gt;", chapter)
    return as_markdown(file, archive.packed(), "epub")
