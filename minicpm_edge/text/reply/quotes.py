"""Whether a place in a reply is inside code or a quotation."""

import re

_FENCE = re.compile(r"`{3,}|~{3,}")
_SET_OFF = re.compile(r" {0,3}>| {4}|\t")  # a block quotation, or indented code
_PAIRS = {"“": "”", "‘": "’", "«": "»", "「": "」", "『": "』"}


def _in_a_fence(before: str) -> bool:
    opened = ""
    for fence in _FENCE.findall(before):
        opened = fence if not opened else "" if fence.startswith(opened) else opened
    return bool(opened)


def is_quoted(before: str) -> bool:
    """`before` must be all of the text before that place."""
    paragraph, line = _FENCE.split(before.rpartition("\n\n")[2])[-1], before.rpartition("\n")[2]
    return (
        _in_a_fence(before)
        or bool(_SET_OFF.match(line))
        or len(re.findall("(?<!`)``?(?!`)", line)) % 2 == 1
        or paragraph.count('"') % 2 == 1
        or len(re.findall(r"(?<!\w)'", line)) > len(re.findall(r"'(?!\w)", line.removesuffix("'")))
        or any(paragraph.rfind(opening) > paragraph.rfind(closing) for opening, closing in _PAIRS.items())
    )
