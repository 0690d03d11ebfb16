"""Web pages as Markdown."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from markdownify import MarkdownConverter
from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

from minicpm_edge.documents.file import HIDDEN_TEXT, File
from minicpm_edge.documents.limits import MAX_CHARACTERS, check_tags, too_much_text
from minicpm_edge.documents.office.numerals import numeral
from minicpm_edge.documents.symbols import TICKED, UNTICKED
from minicpm_edge.files.text import NAME_THE_ENCODING, check_size, decode

_MAX_SPAN, _MAX_TAGS, _MAX_BYTES, _MAX_RULES = 1000, 200_000, 10_000_000, 2000
# markdownify would run these blocks into their neighbours, so they become `div`.
_BLOCKS = re.compile(
    r"<(/?)(?:header|footer|main|nav|aside|address|form|fieldset|legend|details|summary|figure|center|title)(?=[\s>])"
)
_DECLARATION = re.compile(
    r"(?<![\w-])(display|visibility|list-style-type|vertical-align)\s*:\s*([\w-]+)", re.IGNORECASE
)
_NUMERALS = {"a": "lowerLetter", "A": "upperLetter", "i": "lowerRoman", "I": "upperRoman"}
_NUMERALS |= {"lower-alpha": "lowerLetter", "upper-alpha": "upperLetter", "cjk-ideographic": "chineseCounting"}
_NUMERALS |= {"lower-latin": "lowerLetter", "lower-roman": "lowerRoman", "upper-roman": "upperRoman"}
# What stands before each part of these elements of MathML.
_FORMULAS = {"mfrac": ["", "/"], "msup": ["", "^"], "msub": ["", "_"], "msubsup": ["", "_", "^"], "msqrt": ["√"]}


class _Converter(MarkdownConverter):
    def convert_li(self, el: Any, text: str, parent_tags: Any) -> str:
        return f"{el.get('data-label', '-')} {text.strip()}".replace("\n", "\n  ") + "\n" if text.strip() else "\n"


def _rules(css: str) -> Iterator[tuple[str, str]]:
    """Each rule's selector and declarations. Those in an @media block are left out, since they may not apply."""
    depth, pieces = 0, re.split("([{}])", re.sub(r"/\*.*?(\*/|\Z)", "", css, flags=re.DOTALL))
    for at in range(1, len(pieces), 2):
        if pieces[at] == "{" and depth == 0 and "@" not in (selector := pieces[at - 1].rpartition(";")[2]):
            yield selector.strip(), pieces[at + 1]
        depth = max(0, depth + (1 if pieces[at] == "{" else -1))


def _apply_styles(tree: LexborHTMLParser) -> None:
    """Sets the few properties that change the text as attributes. A later rule wins, whatever its selector."""
    rules = [rule for sheet in tree.css("style:not([media=print])") for rule in _rules(sheet.text())]
    styled: list[tuple[LexborNode, str]] = [(node, "display: none") for node in tree.css("[hidden]")]
    for selector, declarations in [rule for rule in rules if _DECLARATION.search(rule[1])][:_MAX_RULES]:
        with suppress(SelectolaxError):
            styled += [(node, declarations) for node in ([] if ":" in selector else tree.css(selector))]
    for node, declarations in [*styled, *((node, node.attrs.get("style") or "") for node in tree.css("[style]"))]:
        for name, value in _DECLARATION.findall(declarations):
            node.attrs[f"css-{name.lower()}"] = value.lower()


def _keep_what_is_seen(tree: LexborHTMLParser, file: File) -> None:
    for box in tree.css("input[type=checkbox i], input[type=radio i]"):
        box.replace_with(f" {TICKED if 'checked' in box.attrs else UNTICKED} ")
    # A page that hides its whole body shows it again by a script.
    for node in reversed(tree.css("body [css-display=none], body [css-visibility=hidden]")):
        if node.text(strip=True):
            file.tell(HIDDEN_TEXT)
        node.decompose(recursive=False)
    for field in tree.css("input[value]:not([type=hidden i], [type=password i])"):
        field.replace_with(f" {field.attrs.get('value') or ''} ")
    for choices in tree.css("select"):
        chosen = choices.css("option[selected]") or choices.css("option")[:1]
        choices.replace_with(f" {', '.join(option.text(strip=True) for option in chosen)} ")
    apart = "[css-display]:not([css-display=inline]), [css-display$=flex] > *, [css-display$=grid] > *, button, label"
    for node in tree.css(f"body :is({apart}):not(tr, td, th, tbody, thead, li)"):
        node.insert_before(" ")
        node.insert_after(" ")


def _keep_numbers_apart(tree: LexborHTMLParser) -> None:
    for node in tree.css("span[css-vertical-align=super]"):
        node.insert_before("<sup>")
        node.insert_after("</sup>")
    tree.strip_tags(["annotation", "annotation-xml"])
    for tag, signs in _FORMULAS.items():
        for formula in tree.css(tag):
            for part, sign in zip([child for child in formula.iter() if child.is_element_node], signs, strict=False):
                is_long = len(part.text(strip=True)) > 1 and part.tag not in ("mn", "mi")
                part.insert_before(sign + "(" * is_long)
                part.insert_after(")" * is_long)


def _label_items(tree: LexborHTMLParser) -> None:
    for items in tree.css("ol"):
        own, step = [item for item in items.iter() if item.tag == "li"], -1 if "reversed" in items.attrs else 1
        style, number = items.attrs.get("css-list-style-type") or items.attrs.get("type"), len(own) if step < 0 else 1
        for item in own:
            given = item.attrs.get("value") or (items.attrs.get("start") if item is own[0] else None) or ""
            number = int(given) if re.fullmatch(r"-?\d{1,9}", given) else number
            item.attrs["data-label"] = "-" if style == "none" else f"{numeral(number, _NUMERALS.get(style or ''))}."
            number += step


def _span(value: str | None) -> int:
    return min(int(value), _MAX_SPAN) if value and re.fullmatch("[1-9][0-9]{0,5}", value) else 1


def _align_cells(tree: LexborHTMLParser, name: str) -> None:
    """Markdown has no cell that spans rows, and with no stand-in the cells beside it would shift left."""
    tags = len(tree.css("*"))
    for body in tree.css("tbody, thead"):
        above: dict[int, tuple[int, int]] = {}  # by column: the last row that is covered, and the width
        for number, row in enumerate(child for child in body.iter() if child.tag == "tr"):
            column = 0
            for cell in [child for child in row.iter() if child.tag in ("td", "th")]:
                while above.get(column, (-1, 0))[0] >= number:
                    check_tags(tags := tags + (width := above[column][1]), name, _MAX_TAGS)
                    for _ in range(width):
                        cell.insert_before(tree.create_node("td"))
                    column += width
                if (width := _span(cell.attrs.get("colspan"))) > 1:
                    cell.attrs["colspan"] = str(width)
                above[column] = number + _span(cell.attrs.get("rowspan")) - 1, width
                column += width


def as_markdown(source: str, file: File) -> str:
    name = file.name
    check_tags(len(re.findall("<[a-zA-Z]", source)), name, _MAX_TAGS)
    tree = LexborHTMLParser(source)  # It repairs unclosed cells, as a browser does.
    _apply_styles(tree)
    tree.strip_tags(["script", "style", "template", "svg"])
    _keep_what_is_seen(tree, file)
    _keep_numbers_apart(tree)
    _label_items(tree)
    if len(tree.text(strip=True)) > MAX_CHARACTERS:
        raise too_much_text(name)
    for image in tree.css("img"):
        image.replace_with(f"[image: {alt}]" if (alt := image.attrs.get("alt")) else "[image]")
    for link in tree.css("a[href]"):
        if not re.match("https?:|mailto:", link.attrs.get("href") or ""):
            del link.attrs["href"]
    for cell in tree.css("td, th"):
        for node in list(cell.traverse(include_text=True)):
            if node.is_text_node and re.search(r"(?<!\\)\|", node.text()):
                node.replace_with(node.text().replace("|", "\\|"))
    _align_cells(tree, name)
    converter = _Converter(
        heading_style="ATX",
        escape_underscores=False,
        escape_asterisks=False,
        table_infer_header=True,
        sup_symbol="<sup>",  # 10² must not become 102.
        sub_symbol="<sub>",
    )
    return re.sub(r"\n(?:[ \t]*\n){2,}", "\n\n", converter.convert(_BLOCKS.sub(r"<\1div", tree.html or ""))).strip()


def read(file: File) -> str:
    check_size(len(file.data), file.name, _MAX_BYTES)
    return as_markdown(decode(file.data, file.name, file.encoding, NAME_THE_ENCODING), file)
