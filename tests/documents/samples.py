"""Small documents, made by other libraries or by hand."""

import io
import zipfile

import openpyxl
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import cidfonts, pdfmetrics
from reportlab.pdfgen.canvas import Canvas

pdfmetrics.registerFont(cidfonts.UnicodeCIDFont("STSong-Light"))
_WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
_PACKAGE = {
    "[Content_Types].xml": '<Types xmlns="http://schemas.openxmlformats.org/package/2006/content-types">'
    '<Override PartName="/word/document.xml" '
    'ContentType="application/vnd.openxmlformats-officedocument.wordprocessingml.document.main+xml"/></Types>',
    "_rels/.rels": '<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships">'
    '<Relationship Id="a" Target="word/document.xml" '
    'Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument"/></Relationships>',
}
PROSE = (
    "The tenant shall keep the rooms in good order and shall tell the owner of any damage as soon as it is found. "
    "The owner shall mend the roof, the walls and the pipes, and may enter for that purpose after giving two days of "
    "notice. If the rent is late by more than a week, the owner may ask for a fee, but may not end the lease for that "
    "reason alone unless it has happened three times within one year. Either of them may end the lease by writing to "
    "the other at least three months ahead, and the deposit is then paid back within thirty days of the last day."
)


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
    others = {f"word/{name}.xml": f"<w:{name} {_WORD}>{content}</w:{name}>" for name, content in parts.items()}
    return archive({"word/document.xml": document, **others, **_PACKAGE})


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
