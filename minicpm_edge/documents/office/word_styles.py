"""What Word's styles and list definitions mean for a paragraph or a run. ECMA-376, part 1, 17.7 and 17.9."""

import re
from typing import NamedTuple

from minicpm_edge.documents.office.archives import Element
from minicpm_edge.documents.office.numerals import numeral
from minicpm_edge.documents.symbols import as_shown

W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_LEVELS, _MOST_ANCESTORS = 9, 20
_TICKS = "☐☒☑✓✔✗✘"
Properties = dict[str, str]


def properties_of(element: Element | None) -> Properties:
    """The value of each child, by its tag. A switch with no value is on, and the fonts give the one for Latin text."""
    children = () if element is None else element
    return {str(each.tag).removeprefix(W): each.get(f"{W}val") or each.get(f"{W}ascii") or "" for each in children}


def is_on(properties: Properties, name: str) -> bool:
    return properties.get(name, "0") not in ("0", "false", "off")


class Styles:
    def __init__(self, root: Element) -> None:
        self._styles = {style.get(f"{W}styleId"): style for style in root.iterfind(f"{W}style")}
        self._found: dict[tuple[str | None, str], Properties] = {}

    def properties(self, style_id: str | None, path: str) -> Properties:
        """Those at this path in a style, and in the styles that it is based on."""
        if (key := (style_id, path)) not in self._found:
            found: Properties = {}
            for _ in range(_MOST_ANCESTORS):
                if style_id is not None and (style := self._styles.get(style_id)) is not None:
                    found, style_id = properties_of(style.find(path)) | found, properties_of(style).get("basedOn")
            self._found[key] = found
        return self._found[key]


class _List(NamedTuple):
    definition: str  # Lists with the same definition share their counters.
    levels: dict[int, Properties]
    restarts: set[int]  # the levels that start again when this list is first used


def _levels(parent: Element) -> dict[int, Properties]:
    return {
        int(level.get(f"{W}ilvl", 0)): properties_of(level) | properties_of(level.find(f"{W}rPr"))
        for level in parent.iter(f"{W}lvl")
    }


class Numbering:
    """Counts a document's paragraphs in order, as Word does. anydoc counts each list apart, and in few numerals."""

    def __init__(self, root: Element, styles: Styles) -> None:
        self._styles, self._lists = styles, dict[str | None, _List]()
        self._counters: dict[str, dict[int, int]] = {}
        definitions = {each.get(f"{W}abstractNumId", ""): each for each in root.iterfind(f"{W}abstractNum")}
        of_styles = {properties_of(each).get("styleLink", ""): key for key, each in definitions.items()}
        for num in root.iterfind(f"{W}num"):
            if (key := properties_of(num).get("abstractNumId", "")) not in definitions:
                continue
            key = of_styles.get(properties_of(definitions[key]).get("numStyleLink", "no link"), key)
            levels, restarts = _levels(definitions[key]) | _levels(num), set[int]()
            for override in num.iterfind(f"{W}lvlOverride"):
                if start := properties_of(override).get("startOverride"):
                    restarts.add(depth := int(override.get(f"{W}ilvl", 0)))
                    levels[depth] = levels.get(depth, {}) | {"start": start}
            self._lists[num.get(f"{W}numId")] = _List(key, levels, restarts)

    def label(self, paragraph: Element) -> str:
        """The label of the next paragraph, indented by its level, or nothing."""
        style = properties_of(paragraph.find(f"{W}pPr")).get("pStyle")
        own = self._styles.properties(style, f"{W}pPr/{W}numPr") | properties_of(paragraph.find(f"{W}pPr/{W}numPr"))
        if not (chosen := self._lists.get(own.get("numId"))):
            return ""
        of_style = (depth for depth, level in chosen.levels.items() if style and level.get("pStyle") == style)
        depth = max(0, min(int(own.get("ilvl") or next(of_style, 0)), _LEVELS - 1))
        counters, level = self._count(chosen, depth), chosen.levels.get(depth, {})

        def number(place: re.Match[str]) -> str:
            shown = chosen.levels.get(at := int(place[1]) - 1, {}).get("numFmt")
            return "" if shown == "none" else numeral(counters.get(at, 1), None if is_on(level, "isLgl") else shown)

        label = re.sub(r"%([1-9])", number, level.get("lvlText", "")[:100]).strip()
        if level.get("numFmt") == "bullet":
            label = label if (label := as_shown(label, level.get("rFonts"))) and label in _TICKS else "-"
        return f"{'  ' * depth}{label} " if label else ""

    def _count(self, chosen: _List, depth: int) -> dict[int, int]:
        counters = self._counters.setdefault(chosen.definition, {})
        if depth in chosen.restarts:
            chosen.restarts.remove(depth)
            counters.pop(depth, None)
        if depth in counters:
            counters[depth] += 1
        for at in range(_LEVELS):
            level = chosen.levels.get(at, {})
            if at <= depth:
                counters.setdefault(at, int(level.get("start") or 0))
            elif depth < int(level.get("lvlRestart") or at):
                counters.pop(at, None)
        return counters
