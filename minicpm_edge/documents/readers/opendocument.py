"""LibreOffice's texts, spreadsheets and slides. As with Word's, what anydoc would misread is rewritten first."""

from bisect import bisect_right
from itertools import accumulate

from lxml import etree

from minicpm_edge.documents.file import HIDDEN_TEXT, TRACKED_CHANGES, File
from minicpm_edge.documents.office.archives import Archive, Element
from minicpm_edge.documents.office.markdown import as_markdown
from minicpm_edge.documents.symbols import TICKED, UNTICKED, as_shown, is_symbol_font

_TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
_PARAGRAPHS = (f"{_TEXT}p", f"{_TEXT}h")
_MOST_ANCESTORS = 20
# The properties of each style, by its family and its name.
Styles = dict[tuple[str | None, str | None], dict[str, str]]


def _attributes(element: Element) -> dict[str, str]:
    """By their names without a namespace."""
    return {name.rpartition("}")[2]: value for name, value in element.items()}


def _plain_text(element: Element) -> str:
    etree.strip_elements(element, f"{_TEXT}page-number", f"{_TEXT}page-count", f"{_TEXT}sheet-name", with_tail=False)
    for space in element.iter(f"{_TEXT}s", f"{_TEXT}tab", f"{_TEXT}line-break"):
        space.text = " "
    return " ".join(" ".join("".join(each.itertext()) for each in element.iter(*_PARAGRAPHS)).split())


def _replace(element: Element, text: str) -> None:
    is_inline = next(element.iterancestors(*_PARAGRAPHS), None) is not None
    element.clear(keep_tail=True)
    element.tag, element.text = f"{_TEXT}{'span' if is_inline else 'p'}", text


def _styles(*roots: Element) -> Styles:
    own: Styles = {}
    for style in (style for root in roots for style in root.iter("{*}style")):
        found = _attributes(style) | {name: value for child in style for name, value in _attributes(child).items()}
        own[_attributes(style).get("family"), _attributes(style).get("name")] = found
    for (family, _), found in own.items():
        for _ in range(_MOST_ANCESTORS):
            found.update(own.get((family, found.pop("parent-style-name", "")), {}) | found)
    return own


def _apply_styles(root: Element, styles: Styles, file: File) -> None:
    families = {f"{_TEXT}span": "text", "{*}table": "table"} | dict.fromkeys(_PARAGRAPHS, "paragraph")
    for element in list(root.iter(*families, f"{_TEXT}section")):
        own = _attributes(element)
        style = styles.get((families.get(str(element.tag), "table"), own.get("style-name", "")), {}) | own
        if style.get("display") in ("none", "false") or style.get("is-hidden") == "true":
            file.tell(HIDDEN_TEXT)
            _replace(element, "")
            continue
        if is_symbol_font(font := style.get("font-name")):
            element.text = as_shown(element.text or "", font)
        position = style.get("text-position", "0").partition(" ")[0]
        if position.strip("0%") and element.tag == f"{_TEXT}span" and (element.text or "").strip():
            mark = "sub" if position.startswith(("sub", "-")) else "sup"
            element.text = f"<{mark}>{element.text}"
            etree.SubElement(element, f"{_TEXT}span").text = f"</{mark}>"


def _empty_hidden_cells(table: Element, file: File) -> None:
    columns = [_attributes(column) for column in table.iter("{*}table-column")]
    ends = list(accumulate(int(column.get("number-columns-repeated", 1)) for column in columns))
    hidden = {index for index, column in enumerate(columns) if column.get("visibility", "visible") != "visible"}
    for row in table.iter("{*}table-row"):
        at, is_hidden = 0, _attributes(row).get("visibility", "visible") != "visible"
        for cell in row if is_hidden or hidden else ():
            first, at = at, at + int(_attributes(cell).get("number-columns-repeated", 1))
            if len(cell) and (is_hidden or {bisect_right(ends, first), bisect_right(ends, at - 1)} <= hidden):
                file.tell(HIDDEN_TEXT)
                del cell[:]
                etree.strip_attributes(cell, "{*}value-type")


def _mark_changes(root: Element, file: File) -> None:
    regions = {_attributes(region).get("id"): region for region in root.iter(f"{_TEXT}changed-region")}
    for mark in list(root.iter(f"{_TEXT}change", f"{_TEXT}change-start", f"{_TEXT}change-end")):
        region = regions.get(_attributes(mark).get("change-id"))
        if region is not None and region.find(f"{_TEXT}format-change") is None:
            file.tell(TRACKED_CHANGES)
            etree.strip_elements(region, "{*}change-info")
            tag = "ins" if region.find(f"{_TEXT}insertion") is not None else "del"
            texts = {f"{_TEXT}change-start": f"<{tag}>", f"{_TEXT}change-end": f"</{tag}>"}
            _replace(mark, texts.get(str(mark.tag)) or f"<del>{_plain_text(region)}</del>")


def _show_forms(root: Element) -> None:
    fields = {_attributes(each).get("id"): each for form in root.iter("{*}forms") for each in form.iter()}
    for control in root.findall(".//{*}control"):
        if (field := fields.get(_attributes(control).get("control", ""))) is not None:
            own, is_box = _attributes(field), etree.QName(field).localname in ("checkbox", "radio")
            is_ticked = own.get("current-state") == "checked" or own.get("current-selected") == "true"
            value = (TICKED if is_ticked else UNTICKED) if is_box else own.get("current-value", own.get("value", ""))
            _replace(control, f"{value} {own.get('label', '')} ")
    for box in root.findall(".//{*}fieldmark"):
        if "CHECKBOX" in _attributes(box).get("type", ""):
            _replace(box, TICKED if any(_attributes(each).get("value") == "true" for each in box) else UNTICKED)


def read(file: File) -> str:
    archive = Archive(file)
    if archive.xml("META-INF/manifest.xml").find(".//{*}encryption-data") is not None:
        return as_markdown(file, file.data, None)  # It raises the error for a password.
    shared = archive.xml("styles.xml")
    with archive.editing("content.xml") as root:
        _apply_styles(root, _styles(shared, root), file)
        _mark_changes(root, file)
        _show_forms(root)
        for table in root.iterfind(".//{*}spreadsheet/{*}table"):
            _empty_hidden_cells(table, file)
        for comment in root.findall(".//{*}annotation"):
            if comment.find(f".//{_TEXT}p") is not None:  # A formula has annotations of another kind.
                _replace(comment, f" [Comment: {_plain_text(comment)}] ")
        for paragraph in root.iter(*_PARAGRAPHS):
            paragraph.tail = " "  # In a drawn shape, anydoc would run the paragraphs together.
        for frame in root.findall("{*}body/{*}text/{*}frame"):  # It finds only the frames that are in a paragraph.
            frame.addprevious(paragraph := etree.Element(f"{_TEXT}p"))
            paragraph.append(frame)
        pages = root.findall("{*}body/{*}text") and shared.findall(".//{*}master-page/*")
    texts = ((etree.QName(each).localname.partition("-")[0], _plain_text(each)) for each in pages)
    return as_markdown(file, archive.packed(), "odt", *(f"[Page {kind}: {text}]" for kind, text in texts if text))
