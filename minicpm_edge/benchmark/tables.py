"""Tables of plain strings, for a terminal or for Markdown."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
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
