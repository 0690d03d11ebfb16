"""Each format as text, and what is said of a file that has none to give."""

import datetime
import struct
import zlib

import pytest
from reportlab.platypus import Paragraph

from minicpm_edge import InputError, read_documents
from tests.documents.samples import archive, docx, paragraph, pdf, xlsx


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(name, data):
        (tmp_path / name.partition(":")[0]).write_bytes(data)
        return read_documents(name)

    return read


def test_a_pdfs_table_keeps_its_rows_and_its_empty_cells_in_whatever_order_it_was_drawn(read):
    columns = [["Item", "租金", "Deposit"], ["Qty", "", "2"], ["Price", "1", "3"]]
    cells = [(72 + 100 * x, 680 - 14 * y, text) for x, column in enumerate(columns) for y, text in enumerate(column)]
    (document,) = read("a.pdf", pdf([(72, 720, "1."), (100, 720, "Terms"), *cells, (72, 630, "Signed.")]))
    assert document.text == "1. Terms\n| Item | Qty | Price |\n| 租金 |  | 1 |\n| Deposit | 2 | 3 |\nSigned."


def test_prose_in_two_columns_is_read_one_at_a_time_and_a_stamp_stays_whole(read):
    lines = [f"This is line {n} of a long paper in columns" for n in range(12)]

    def page(canvas):
        for n, line in enumerate(lines):
            canvas.drawString(50 + 270 * (n // 6), 700 - 24 * (n % 6) - 12 * (n // 6), line)
        canvas.rotate(90)
        canvas.drawString(630, -20, "Draft copy")

    assert read("a.pdf", pdf(page))[0].text.split("\n") == [*lines, "Draft copy"]


def test_a_page_that_is_stored_on_its_side_keeps_its_table(read):
    def page(canvas):
        canvas.setPageRotation(90)
        canvas.rotate(90)
        for x, y, text in [(99, -99, "Rent"), (99, -115, "Fee"), (300, -99, "12"), (300, -115, "34")]:
            canvas.drawString(x, y, text)

    assert read("a.pdf", pdf(page))[0].text == "| Rent | 12 |\n| Fee | 34 |"


def test_a_footnotes_mark_is_no_digit_of_the_number_before_it(read):
    def page(canvas):
        (line := Paragraph("Pay 1,200<super>13</super> now")).wrap(300, 20)
        line.drawOn(canvas, 72, 700)

    assert read("a.pdf", pdf(page))[0].text == "Pay 1,200^13 now"


def test_what_was_typed_into_a_form_is_read(read):
    def page(canvas):
        canvas.drawString(72, 700, "Tenant:")
        canvas.acroForm.textfield(name="t", value="Ann Lee", x=140, y=694, height=20)

    assert read("a.pdf", pdf(page))[0].text == "| Tenant: | Ann Lee |"


def test_pages_are_chosen_and_scanned_ones_are_named(read):
    data = pdf("One", None, None, "Four", "Five")
    (document,) = chosen = read("a.pdf:1,4-", data)
    assert (document.name, chosen.notices) == ("a.pdf (pages 1,4-)", [])
    assert document.text == "[Page 1]\nOne\n\n[Page 4]\nFour\n\n[Page 5]\nFive"
    assert "cannot be read: 2-3." in read("a.pdf", data).notices[0]


def test_word(read):
    cells = "".join(f"<w:tr>{''.join(f'<w:tc>{paragraph(c)}</w:tc>' for c in row)}</w:tr>" for row in ("名价", "a|"))
    changed = "<w:p><w:del><w:r><w:delText>old</w:delText></w:r></w:del><w:ins><w:r><w:t>a_b</w:t></w:r></w:ins></w:p>"
    (document,) = read("a.docx", docx(f"{changed}<w:tbl>{cells}</w:tbl>", header1=paragraph("Acme")))
    assert document.text == "a_b\n\n| 名 | 价 |\n| --- | --- |\n| a | \\| |\n\n[Page header: Acme]"


def test_html_in_an_old_encoding_with_unclosed_and_spanning_cells(read):
    page = """<meta charset=gbk><script>x()</script><p>10<sup>2</sup> &lt;b&gt; <img src="data:AAAA" alt=猫>
    <table><tr><th>城市<th>年<th>数<tr><td rowspan=2>北京<td>1<td>a|&lt;i&gt;<tr><td>2<td>3</table>"""
    assert read("a.html", page.encode("gbk"))[0].text.split("\n") == [
        "10<sup>2</sup> <b> [image: 猫]",
        "",
        "| 城市 | 年 | 数 |",
        "| --- | --- | --- |",
        "| 北京 | 1 | a\\|<i> |",
        "|  | 2 | 3 |",
    ]


def test_rich_text_under_another_name(read):
    data = rb"{\rtf1\ansi{\fonttbl\f0\fnil\fcharset134 Song;}"
    data += rb"\f0 \'d7\'e2\'bd\'f0 \u-10179?\u-8704?\par {a\par}\cell b\cell\row}"
    assert read("a.doc", data)[0].text == "租金 😀\na|b|"


def test_a_workbooks_cells_are_as_excel_shows_them(read):
    def change(book):
        book["账"]["A2"].number_format, book["账"]["B2"].number_format = "00000", "0.0%"
        book["Old"].sheet_state = "hidden"

    rows = [["a|b", None, "两\n行"], [501, 0.075, 0.1 + 0.2, datetime.date(2026, 1, 2), "=A2*2", True]]
    assert read("a.xlsx", xlsx(change, 账=rows, Empty=[], Old=[[1]]))[0].text == (
        "## 账\n\n| a\\|b |  | 两 行 |\n| 00501 | 7.5% | 0.3 | 2026-01-02 | =A2*2 | TRUE |\n\n## Old (hidden)\n\n| 1 |"
    )


def lying_about_its_size():
    data = bytearray(docx(" " * 40_000_000))
    struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 24, 1000)
    return bytes(data)


def packed_twice():
    packed = zlib.compress(zlib.compress(b" " * 70_000_000, 1))
    return b"%PDF-1.4\n1 0 obj<</Filter[/FlateDecode/FlateDecode]>>stream\n" + packed + b"\nendstream"


@pytest.mark.parametrize(
    ("name", "make", "told"),
    [
        ("a.pdf", lambda: pdf(None), "is a scan"),
        ("a.pdf", lambda: pdf("Hi", encrypt="secret"), "password"),
        ("a.pdf", lambda: pdf("Hi")[:500], "damaged"),
        ("a.pdf", lambda: b"<html>Sign in</html>", "damaged"),
        ("a.pdf", packed_twice, "unpacks"),
        ("a.pdf:2-9", lambda: pdf("a", "b"), "pages 1 to 2, and no 2-9"),
        ("a.txt:1", lambda: b"Hi", "not a PDF"),
        ("a.docx", lambda: b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le"), "password"),
        ("a.docx", lambda: docx("<w:p>"), "damaged"),
        ("a.docx", lambda: docx(paragraph("Hi"))[:-30], "damaged"),
        ("a.docx", lambda: docx(""), "no text"),
        ("a.docx", lambda: docx(" " * 40_000_000), "unpacks"),
        ("a.docx", lying_about_its_size, "damaged"),
        ("a.docx", lambda: docx(paragraph("&a;"), '<!DOCTYPE d [<!ENTITY a "b">]>'), "entities"),
        ("a.xlsx", lambda: archive({"xl/workbook.xml": "<"}), "damaged"),
        ("a.xls", lambda: b"\xd0\xcf\x11\xe0\0", "Save it as PDF, DOCX or XLSX"),
        ("a.xlsx", lambda: archive({"xl/workbook.xml": "<c/>" * 5_000_000}), "limit of 4,000,000 tags"),
        ("a.html", lambda: b"<table><tr>" + b"<td rowspan=9 colspan=999>" * 300 + b"<tr><td>", "tags"),
        ("a.rtf", lambda: rb"{\rtf1 {\b cut", "damaged"),
        ("a.html", lambda: b"<div>" * 5000 + b"x", "nested too deeply"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(read, name, make, told):
    with pytest.raises(InputError, match=f"^{name.partition(':')[0]} .*{told}"):
        read(name, make())
