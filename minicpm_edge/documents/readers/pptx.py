"""PowerPoint's slides, each under its number."""

from lxml import etree

from minicpm_edge.documents.file import HIDDEN_TEXT, File
from minicpm_edge.documents.office.archives import Archive, Element, relationship_id
from minicpm_edge.documents.office.markdown import as_markdown
from minicpm_edge.documents.symbols import as_shown

_MAIN = "ppt/presentation.xml"
_SHAPE = """<sp xmlns="http://schemas.openxmlformats.org/presentationml/2006/main"><txBody>
<p xmlns="http://schemas.openxmlformats.org/drawingml/2006/main"><r><t>{}</t></r></p></txBody></sp>"""


def _rewrite(slide: Element, heading: str, file: File) -> None:
    for properties in slide.findall(".//{*}cNvPr[@hidden]"):
        if properties.get("hidden") in ("1", "true"):
            file.tell(HIDDEN_TEXT)
            [*properties.iterancestors()][1].clear()
    for run in slide.iterfind(".//{*}r"):
        if (style := run.find("{*}rPr")) is not None and (text := run.find("{*}t")) is not None and text.text:
            fonts = {etree.QName(font).localname: font.get("typeface") for font in style}
            # The `sym` font is only for the private code points.
            text.text = "".join(as_shown(c, fonts.get("sym" if c >= "\uf000" else "latin")) for c in text.text)
            if (baseline := style.get("baseline", "0")).strip("0%") and text.text.strip():
                text.text = "<{0}>{1}</{0}>".format("sub" if baseline.startswith("-") else "sup", text.text)
    for shapes in slide.iterfind("{*}cSld/{*}spTree"):
        shapes.insert(0, etree.fromstring(_SHAPE.format(heading)))


def read(file: File) -> str:
    archive = Archive(file)
    parts = archive.relationships(_MAIN)
    if not (slides := archive.xml(_MAIN).findall("{*}sldIdLst/{*}sldId")):
        return ""
    for number, listed in enumerate(slides, start=1):
        with archive.editing(path := parts[relationship_id(listed)].path) as slide:
            _rewrite(slide, f"[Slide {number}{', hidden' * (slide.get('show') in ('0', 'false'))}]", file)
        with archive.editing(archive.related(path, "notesSlide")) as notes:
            if any((text.text or "").strip() for text in notes.iterfind(".//{*}r/{*}t")):
                _rewrite(notes, "[Speaker notes]", file)
    if archive.paths(r"ppt/comments/.+"):
        file.tell("comments cannot be read.")
    return as_markdown(file, archive.packed(), "pptx")
