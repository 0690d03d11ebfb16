"""HTML as Markdown."""

import re

from markdownify import MarkdownConverter
from selectolax.lexbor import LexborHTMLParser

from minicpm_edge.documents.limits import MAX_CHARACTERS, check_tags, too_much_text

_MAX_SPAN, _MAX_TAGS = 1000, 200_000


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


def as_markdown(source: str, name: str) -> str:
    check_tags(len(re.findall("<[a-zA-Z]", source)), name, _MAX_TAGS)
    tree = LexborHTMLParser(source)  # It repairs unclosed cells, as a browser does.
    tree.strip_tags(["script", "style", "template", "svg"])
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
    converter = MarkdownConverter(
        heading_style="ATX",
        bullets="-",
        escape_underscores=False,
        escape_asterisks=False,
        table_infer_header=True,
        sup_symbol="<sup>",  # 10² must not become 102.
        sub_symbol="<sub>",
    )
    return re.sub(r"\n{3,}", "\n\n", converter.convert(tree.html or ""))
