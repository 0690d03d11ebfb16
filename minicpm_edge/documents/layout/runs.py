"""Characters joined into runs, and runs into rows. Distances are in the heights of the text."""

import math
import re
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from minicpm_edge.documents.symbols import TICKED, UNTICKED

# A wider gap parts two runs, and a far narrower one ends a number.
_RUN_GAP, _DIGIT_GAP = 0.8, 0.15
# Text that is this much taller than other text is not on one line with it.
_TALLER = 2.2
_LEADERS = (".....", "..... ", ". . . . ")
_NUMBER = re.compile(r"[\W\d]*\d[\W\d]*(?:[A-Za-z]{1,3})?")


@dataclass(eq=False, slots=True)
class TextRun:
    """Characters side by side."""

    text: str
    left: float
    right: float
    middle: float  # upwards
    height: float
    order: int = 0  # in which the page draws its runs

    @property
    def is_number(self) -> bool:
        return len(self.text) < 40 and bool(_NUMBER.fullmatch(self.text))

    @property
    def is_long(self) -> bool:
        """Too long for a usual cell."""
        return self.right - self.left > 12 * self.height

    def is_level_with(self, other: "TextRun") -> bool:
        """A tall letter is not level with all the lines that it reaches. Some fonts give a full stop no height."""
        low, high = (self.height, other.height) if self.height < other.height else (other.height, self.height)
        if high > 1.5 * low and self.text[0].isalnum() and other.text[0].isalnum():
            high = 1.5 * low
        return abs(self.middle - other.middle) <= high / 2

    def gap_to(self, other: "TextRun") -> float:
        """It may be on either side, since some scripts run leftwards."""
        return max(other.left - self.right, self.left - other.right)

    def extend(self, other: "TextRun") -> bool:
        """Adds the character that is drawn next, if it is near enough."""
        height = max(self.height, other.height)
        if self.gap_to(other) > _RUN_GAP * height or not self.is_level_with(other):
            return False
        if height > _TALLER * min(self.height, other.height) and self.text[-1].isalnum() and other.text.isalnum():
            return False
        if self.text.endswith(_LEADERS) and other.text != ".":
            return False
        if self.text[-1].isdigit() and (other.text.isalnum() or other.text in "-−"):
            # A footnote's mark, or a power, must not pass for a number's last digit.
            is_raised = other.middle - self.middle > self.height / 8 and other.height < 0.85 * self.height
            if is_raised and not other.text.isalpha() and not re.search(r"\^[-−]?\d+$", self.text[-12:]):
                self.text += "^"
            elif other.left - self.right > _DIGIT_GAP * height:
                self.text += " "
        self.take(other, "")
        return True

    def take(self, other: "TextRun", between: str = " ") -> None:
        self.text += between + other.text
        self.left, self.right = min(self.left, other.left), max(self.right, other.right)
        if other.height > self.height:
            self.middle, self.height = other.middle, other.height


Row = list[TextRun]


def _on_one_level(runs: list[TextRun]) -> list[Row]:
    rows: list[Row] = []
    for run in runs:
        if rows and rows[-1][0].is_level_with(run):
            rows[-1].append(run)
        else:
            rows.append([run])
    return [sorted(row, key=lambda run: run.left) for row in rows]


def rows_of(runs: list[TextRun]) -> list[Row]:
    """From the top down, and each from the left."""
    return _on_one_level(sorted(runs, key=lambda run: -run.middle))


def _is_prose(line: Row, neighbours: list[Row]) -> bool:
    """Whether this is a long line with a wide space, or words spread evenly to the width of a whole line nearby."""
    gaps, tolerance = [one.gap_to(other) for one, other in pairwise(line)], line[0].height / 2
    if 2 * sum(run.is_number for run in line) >= len(line):
        return False
    if any(" " in run.text for run in line):
        return max(gaps) < 3 * tolerance and any(run.is_long for run in line)
    if max(gaps) - min(gaps) > tolerance:
        return False
    # A paragraph's first line may be indented. With several even gaps, the right edge need not match so well.
    whole = [other[0] for other in neighbours if not other[1:] and abs(other[0].left - line[0].left) < 6 * tolerance]
    reach = tolerance if len(line) == 2 else math.inf if len(whole) == 2 else 8 * tolerance
    return any(abs(other.right - line[-1].right) < reach for other in whole)


def _join_loose_lines(runs: list[TextRun]) -> list[TextRun]:
    lines = _on_one_level(runs)
    for at in [*range(len(lines)), *reversed(range(len(lines)))]:  # A line that is joined is evidence for the next.
        first, *rest = line = lines[at]
        near = [
            each for each in lines[max(0, at - 1) : at + 2] if abs(each[0].middle - first.middle) < 2 * first.height
        ]
        starts = {round(run.left) for each in near if each is not line for run in each[1:]}
        if rest and not starts.issuperset(round(run.left) for run in rest) and _is_prose(line, near):
            for run in rest:
                first.take(run)
            lines[at] = [first]
    return sorted((run for line in lines for run in line), key=lambda run: run.order)


def _join_tick_boxes(runs: list[TextRun]) -> list[TextRun]:
    """A box that stands close before its label is no cell of its own."""
    taken = set()
    for box, label in (pair for row in rows_of(runs) for pair in pairwise(row)):
        if box.text in (TICKED, UNTICKED) and len(label.text) > 1 and box.gap_to(label) < 1.5 * label.height:
            label.text, label.left = f"{box.text} {label.text}", box.left
            taken.add(box)
    return [run for run in runs if run not in taken]


def tidied(runs: list[TextRun]) -> tuple[list[TextRun], list[TextRun]]:
    """The runs of a page's text, and those of any watermark that lies across it."""
    for order, run in enumerate(runs):
        run.text, run.order = run.text.strip(), order
    usual = median(run.height for run in runs)
    tall, gone, watermarks = [run for run in runs if run.height > _TALLER * usual], set(), []
    for run in tall[:100]:
        beside = [
            other
            for other in runs
            if other.height * _TALLER < run.height and abs(other.middle - run.middle) < run.height / 2
        ]
        touching = [other for other in beside if other.right > run.right and run.gap_to(other) < 1.5 * other.height]
        if len(run.text) == 1 and run.text.isalpha() and touching:  # a paragraph's large first letter
            first = max(touching, key=lambda other: other.middle)
            first.text = run.text + " " * (not first.text[0].isalpha()) + first.text
            gone.add(run)
        elif any(
            run.gap_to(other) < -other.height and abs(other.middle - run.middle) < run.height / 4 for other in beside
        ):
            watermarks.append(run)
            gone.add(run)
    return _join_tick_boxes(_join_loose_lines([run for run in runs if run not in gone])), watermarks
