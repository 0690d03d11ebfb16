"""Tables, for a terminal, Markdown or a spreadsheet."""

from dataclasses import dataclass

from minicpm_edge.benchmark.statistics import Estimate


class Figure(str):
    """A cell that holds a measurement. A row's other cells say what was measured."""

    value: float | None = None


def figure(value: float | None, form: str = ".2f", text: str | None = None) -> Figure:
    cell = Figure("-" if value is None else text or format(value, form))
    cell.value = value
    return cell


def shown(found: Estimate | None, digits: int = 1, scale: float = 1, unit: str = "") -> Figure:
    return figure(found.median * scale, text=found.show(digits, scale, unit)) if found else figure(None)


def gigabytes(count: float | None) -> Figure:
    return figure(count and count / 1e9)


@dataclass(frozen=True)
class ResultTable:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        table = "\n".join("| " + " | ".join(map(literal, cells)) + " |" for cells in lines)
        return "\n\n".join(filter(None, [f"### {literal(self.title)}", table, literal(self.note)])) + "\n"


def literal(text: str) -> str:
    escaped = "".join(f"\\{letter}" if letter in "\\|<*_`" else letter for letter in text)
    return " ".join(escaped.replace("](", "]\\(").split())
