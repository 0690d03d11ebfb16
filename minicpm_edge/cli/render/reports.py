"""A benchmark's report, in a terminal or as Markdown."""

from typing import TextIO

import click
from rich import box
from rich.table import Table

from minicpm_edge.benchmark.report import Report
from minicpm_edge.benchmark.tables import literal
from minicpm_edge.cli.console import console, printable


def show_report(report: Report, markdown: bool, stream: TextIO) -> None:
    if markdown:
        heading = "".join(f"- {literal(line)}\n" for line in report.heading)
        click.echo(printable("\n".join([heading, *(table.markdown() for table in report.tables)])), file=stream)
        return
    screen = console(stream)
    if not screen.is_terminal:
        screen.width = 140
    screen.print(printable("\n".join(report.heading)))
    for table in report.tables:
        drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for name in table.header:
            drawn.add_column(printable(name), overflow="fold")
        for row in table.rows:
            drawn.add_row(*map(printable, row))
        screen.print(f"\n{table.title}", style="bold")
        screen.print(drawn)
        if table.note:
            screen.print(printable(table.note), style="dim")
