"""The time and memory that reading a document takes, at a usual size and at ten times that."""

import io
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import click

from bench.common import out_flag, publish
from minicpm_edge.benchmark.tables import ResultTable

_SENTENCE = "Clause {}: the tenant shall keep the rooms in good order, and pay for any damage."
_READER = """
import json, sys, time
from minicpm_edge import read_documents, read_table
from minicpm_edge.benchmark.footprint import peak_resident_bytes
before, began = peak_resident_bytes(), time.perf_counter()
read_table(sys.argv[1], column="c0") if "table" in sys.argv[1] else read_documents(sys.argv[1])
print(json.dumps([time.perf_counter() - began, peak_resident_bytes() - before]))
"""


def _docx(count: int) -> bytes:
    from minicpm_edge.documents.office.archives import zipped
    from minicpm_edge.documents.office.word_styles import W

    body = "".join(f"<p><pPr/><r><rPr><b/></rPr><t>{_SENTENCE.format(n)}</t></r></p>" for n in range(count))
    return zipped({"word/document.xml": f'<document xmlns="{W[1:-1]}"><body>{body}</body></document>'})


def _html(count: int) -> bytes:
    items, rows = ("".join(tag + _SENTENCE.format(n) for n in range(count // 2)) for tag in ("<li>", "<tr><td>"))
    return f"<ol>{items}</ol><table>{rows}</table>".encode()


def _rtf(count: int) -> bytes:
    return ("{\\rtf1 " + "".join(f"{{\\b {_SENTENCE.format(n)}}}\\par " for n in range(count)) + "}").encode()


def _pdf(count: int) -> bytes:
    from reportlab.pdfgen.canvas import Canvas

    canvas = Canvas(out := io.BytesIO())
    for n in range(count):
        canvas.drawString(40, 780 - n % 50 * 14, _SENTENCE.format(n))
        canvas.drawRightString(560, 780 - n % 50 * 14, f"{n:,}")
        if n % 50 == 49:
            canvas.showPage()
    canvas.save()
    return out.getvalue()


def _xlsx(count: int) -> bytes:
    """Twenty columns, of text, plain numbers, dates, percentages and codes with leading zeros."""
    import openpyxl

    sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
    sheet.append([f"c{column}" for column in range(20)])
    for n in range(count):
        cells = [openpyxl.cell.WriteOnlyCell(sheet, value) for value in (45000 + n % 900, n / count, n)]
        for cell, code in zip(cells, ("yyyy-mm-dd", "0.0%", "0000000"), strict=True):
            cell.number_format = code
        sheet.append([f"Ticket {n}", *cells, *(n * column if column % 2 else "open" for column in range(16))])
    book.save(out := io.BytesIO())
    return out.getvalue()


# The writer of each file, and its usual number of paragraphs or rows.
_FILES: dict[str, tuple[Callable[[int], bytes], int]] = {
    "text.docx": (_docx, 2000),
    "text.html": (_html, 2000),
    "text.rtf": (_rtf, 2000),
    "text.pdf": (_pdf, 2000),
    "table.xlsx": (_xlsx, 20_000),
}


@click.command()
@out_flag
def documents(out: Path | None) -> None:
    """Read made-up documents of two sizes, each in a new process. It needs the `dev` extra."""
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, (write, usual) in _FILES.items():
            for count in (usual, 10 * usual):
                Path(scratch, name).write_bytes(write(count))
                seconds, peak = json.loads(
                    subprocess.check_output([sys.executable, "-c", _READER, f"{scratch}/{name}"])
                )
                rows.append([name, f"{count:,}", f"{seconds:.1f}", f"{peak / 1e6:,.0f}"])
    header = ["file", "paragraphs or rows", "seconds, with imports", "MB more at the peak"]
    publish("documents", [ResultTable("Reading documents", header, rows)], out)
