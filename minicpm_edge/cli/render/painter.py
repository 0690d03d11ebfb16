"""Prints finished lines once, and redraws only a tail that fits the screen, so scrollback stays clean."""

from rich.console import Console, RenderableType
from rich.segment import Segment, Segments

Line = list[Segment]


def _trimmed(line: Line) -> Line:
    while line and not line[-1].text.strip():
        line = line[:-1]
    return [*line[:-1], line[-1]._replace(text=line[-1].text.rstrip())] if line else line


class Painter:
    """rich's Live counts its lines at the width that it drew them, and leaves copies behind after a resize."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._tail_widths: list[int] = []

    def lines(self, renderable: RenderableType, indent: int = 0) -> list[Line]:
        options = self._console.options.update(width=max(self._console.width - indent, 8))
        drawn = self._console.render_lines(renderable, options, pad=False)
        return [_trimmed([Segment(" " * indent), *line]) for line in drawn]

    def paint(self, finished: list[Line], tail: list[Line]) -> None:
        width, height = self._console.size
        # Half the screen, so that the tail is still within reach after the window is made half as wide.
        tail = tail[-max(height // 2 - 1, 1) :]
        rows = sum(max(1, -(-cells // width)) for cells in self._tail_widths)
        # Row by row: erasing to the end of the screen from its top makes some terminals save it to scrollback.
        erase = "\r" + "\x1b[A\x1b[2K" * rows
        with self._console.capture() as captured:
            self._console.print(
                Segments(part for line in finished + tail for part in (*line, Segment.line())), end="", crop=False
            )
        self._console.file.write(erase + captured.get())
        self._console.file.flush()
        self._tail_widths = [Segment.get_line_length(line) for line in tail]
