"""Word's documents. anydoc reads them, after all that it would drop or misread has been rewritten as plain text."""

import re

from lxml import etree

from minicpm_edge.documents.file import HIDDEN_TEXT, TRACKED_CHANGES, File
from minicpm_edge.documents.office.archives import Archive, Element
from minicpm_edge.documents.office.markdown import as_markdown
from minicpm_edge.documents.office.word_styles import Numbering, Properties, Styles, W, is_on, properties_of
from minicpm_edge.documents.symbols import TICKED, UNTICKED, as_shown

_CHANGES = {f"{W}ins": "ins", f"{W}moveTo": "ins", f"{W}del": "del", f"{W}moveFrom": "del"}
_SCRIPTS = {"superscript": "sup", "subscript": "sub"}
_CHARACTERS = {f"{W}noBreakHyphen": "-", f"{W}tab": "\t", f"{W}ptab": "\t"}
# anydoc passes over what these hold, at least in some places.
_WRAPPERS = [f"{W}{tag}" for tag in ("sdt", "sdtContent", "customXml", "del", "moveFrom")]
_FIELD_PARTS = (f"{W}fldChar", f"{W}instrText")


def _text(text: str) -> Element:
    element = etree.Element(f"{W}t", {"{http://www.w3.org/XML/1998/namespace}space": "preserve"})
    element.text = text
    return element


def _plain_text(root: Element) -> str:
    pieces = (" " if each.tag != f"{W}t" else each.text or "" for each in root.iter(f"{W}p", f"{W}br", f"{W}t"))
    return " ".join("".join(pieces).split())


def _form_value(field: Element) -> str:
    """What an old-style tick box or drop-down list shows."""
    if (box := field.find(f"{W}ffData/{W}checkBox")) is not None:
        state = properties_of(box)
        return TICKED if is_on(state, "checked" if "checked" in state else "default") else UNTICKED
    entries = [entry.get(f"{W}val", "") for entry in field.iter(f"{W}listEntry")]
    state = properties_of(field.find(f"{W}ffData/{W}ddList"))
    return "".join(entries[int(state.get("result") or state.get("default") or 0) :][:1])


def _script_of(run: Element, style: Properties) -> str | None:
    """Besides true superscripts, a few characters may just be moved up or down. The distance is in half points."""
    shift = int(moved) if re.fullmatch(r"-?\d+", moved := style.get("position", "")) else 0
    if abs(shift) >= 4 and len(_plain_text(run)) <= 4:
        return "sup" if shift > 0 else "sub"
    return _SCRIPTS.get(style.get("vertAlign", ""))


class _Rewriter:
    def __init__(self, file: File, archive: Archive, main: str) -> None:
        self._tell, self._styles = file.tell, Styles(archive.xml(archive.related(main, "styles")))
        self._numbering = Numbering(archive.xml(archive.related(main, "numbering")), self._styles)
        self._comments: dict[str | None, str] = {}
        for comment in self.rewrite(archive.xml(archive.related(main, "comments"))):
            author = f" by {name}" if (name := comment.get(f"{W}author")) else ""
            self._comments[comment.get(f"{W}id")] = f" [Comment{author}: {_plain_text(comment)}]"

    def rewrite(self, root: Element) -> Element:
        for choice in root.findall(".//{*}AlternateContent"):
            if choice.find(f"{{*}}Choice//{W}txbxContent") is not None:
                etree.strip_elements(choice, "{*}Fallback")  # It repeats the text box.
        etree.strip_elements(root, f"{W}sdtPr", f"{W}sdtEndPr", f"{W}rubyPr", f"{W}rt")
        if root.find(f".//{W}altChunk") is not None:
            self._tell("a part that was inserted from another file cannot be read. Save the file again in Word.")
        for run in root.findall(f".//{W}r"):
            self._run(run)
        for ruby in root.findall(f".//{W}ruby"):
            ruby.addnext(_text(_plain_text(ruby)))
            ruby.clear()
        etree.strip_tags(root, *_WRAPPERS)
        for paragraph in root.findall(f".//{W}p"):
            self._label(paragraph)
        return root

    def _run(self, run: Element) -> None:
        own, marks = properties_of(run.find(f"{W}rPr")), list[str]()
        style = self._styles.properties(own.get("rStyle"), f"{W}rPr") | own
        for parent in run.iterancestors():
            marks += [_CHANGES[parent.tag]] if parent.tag in _CHANGES else []
            if parent.tag == f"{W}p":
                style = self._styles.properties(properties_of(parent.find(f"{W}pPr")).get("pStyle"), f"{W}rPr") | style
                break
        for child in list(run):
            self._as_text(child, style.get("rFonts"))
        has_text = any((text.text or "").strip() for text in run.iterfind(f"{W}t"))
        if is_on(style, "vanish"):
            if has_text:
                self._tell(HIDDEN_TEXT)
            run[:] = [child for child in run if child.tag in _FIELD_PARTS]
        elif has_text:
            self._mark(run, style, marks)

    def _mark(self, run: Element, style: Properties, marks: list[str]) -> None:
        if marks:
            self._tell(TRACKED_CHANGES)
        for mark in filter(None, [_script_of(run, style), *marks]):
            run.insert(0, _text(f"<{mark}>"))
            run.append(_text(f"</{mark}>"))

    def _as_text(self, child: Element, font: str | None) -> None:
        if child.tag in (f"{W}t", f"{W}delText"):
            child.tag, child.text = f"{W}t", as_shown(child.text or "", font)
        elif child.tag == f"{W}sym":
            code = int(child.get(f"{W}char", "20"), 16)
            child.addnext(_text(as_shown(chr(max(code, 0x20)), child.get(f"{W}font"))))
        elif child.tag == f"{W}fldChar" and len(child):
            child.addprevious(_text(_form_value(child)))
        elif child.tag == f"{W}commentReference" and (run := child.getparent()) is not None:
            run.addnext(comment := etree.Element(f"{W}r"))
            comment.append(_text(self._comments.get(child.get(f"{W}id"), "")))
        elif child.tag in _CHARACTERS:
            child.tag, child.text = f"{W}t", _CHARACTERS[child.tag]
            child.attrib.update(_text("").attrib)

    def _label(self, paragraph: Element) -> None:
        if (properties := paragraph.find(f"{W}pPr")) is None:
            return
        mark, is_empty = properties_of(properties.find(f"{W}rPr")), paragraph.find(f".//{W}t") is None
        is_gone = "del" in mark or "moveFrom" in mark or (is_empty and is_on(mark, "vanish"))
        label = (
            "" if is_gone or (is_empty and len(properties.findall(f"{W}sectPr"))) else self._numbering.label(paragraph)
        )
        if label and not (is_empty and label.strip() == "-"):
            properties.addnext(run := etree.Element(f"{W}r"))
            run.append(_text(label))
        # The list 0 is no list, so anydoc adds no label of its own.
        etree.strip_elements(properties, f"{W}numPr")
        etree.SubElement(etree.SubElement(properties, f"{W}numPr"), f"{W}numId", {f"{W}val": "0"})


def read(file: File) -> str:
    archive = Archive(file)
    main = archive.paths(r"word/document\w*\.xml")[0]
    rewriter, margins = _Rewriter(file, archive, main), []
    for path in (main, archive.related(main, "footnotes"), archive.related(main, "endnotes")):
        with archive.editing(path) as root:
            rewriter.rewrite(root)
    for path in archive.paths(r"word/(header|footer)\d*\.xml"):
        if text := _plain_text(rewriter.rewrite(archive.xml(path))):
            margins.append(f"[Page {re.sub(r'word/|[0-9]*[.]xml', '', path)}: {text}]")
    return as_markdown(file, archive.packed(), "docx", *margins)
