"""Draws docs/chat.png from a real chat in a pseudo-terminal: python -m docs.screenshot [MODEL]."""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from tests.terminal import COMMAND, Terminal

ROWS, COLUMNS = 26, 100
COLOURS = {
    "default": "#d8dee9",
    "brown": "#ebcb8b",
    "blue": "#81a1c1",
    "cyan": "#88c0d0",
    "green": "#a3be8c",
    "magenta": "#b48ead",
}

terminal = Terminal([*COMMAND, "--model", sys.argv[1] if len(sys.argv) > 1 else "demo", "--no-history"], ROWS, COLUMNS)
terminal.enter("What is the capital of France?")
terminal.enter("Write a Python function that checks whether a number is prime. Give only the code.")
terminal.child.close(force=True)

rows = [*terminal.screen.history.top, *(terminal.screen.buffer[y] for y in range(ROWS))][
    : len(terminal.text.split("\n"))
]
figure = Figure(figsize=((COLUMNS + 4) * 0.0835, (len(rows) + 2) * 0.19), facecolor="#22262e")
for y, row in enumerate(rows):
    for x, cell in row.items():
        figure.text(
            (x + 2) / (COLUMNS + 4),
            1 - (y + 1.7) / (len(rows) + 2),
            cell.data,
            color=COLOURS.get(cell.fg.removeprefix("bright"), COLOURS["default"]),
            weight="bold" if cell.bold else "normal",
            family="DejaVu Sans Mono",
            size=10,
        )
figure.savefig(Path(__file__).with_name("chat.png"), dpi=144)
