"""Small documents, made by other libraries or by hand."""

import io
import zipfile

import openpyxl
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import cidfonts, pdfmetrics
from reportlab.pdfgen.canvas import Canvas

pdfmetrics.registerFont(cidfonts.UnicodeCIDFont("STSong-Light"))
_WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'


def pdf(*pages, **options):
    """A page is a text, a list of (x, y, text), a function that draws, or None for a scan."""
    canvas = Canvas(out := io.BytesIO(), **options)
    for page in pages:
        if page is None:
            from PIL import Image

            canvas.drawImage(ImageReader(Image.new("L", (9, 9))), 0, 0, 500, 700)
        elif callable(page):
            page(canvas)
        else:
            for x, y, text in [(72, 700, page)] if isinstance(page, str) else page:
                canvas.setFont("Helvetica" if text.isascii() else "STSong-Light", 10)
                canvas.drawString(x, y, text)
        canvas.showPage()
    canvas.save()
    return out.getvalue()


def archive(parts):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        for name, content in parts.items():
            file.writestr(name, content)
    return out.getvalue()


def paragraph(text):
    return f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"


def docx(body, prologue="", **parts):
    document = f"{prologue}<w:document {_WORD}><w:body>{body}</w:body></w:document>"
    others = {f"word/{name}.xml": f"<w:hdr {_WORD}>{content}</w:hdr>" for name, content in parts.items()}
    return archive({"word/document.xml": document, **others})


def xlsx(change=lambda book: None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    change(book)
    book.save(out := io.BytesIO())
    return out.getvalue()
