"""Files that LibreOffice and Chromium saved. On Debian: apt install libreoffice-{writer,calc,impress} chromium."""

import re
import shutil
import subprocess

import pytest

from minicpm_edge import read_documents, read_table
from tests.documents.samples import PROSE, docx, xlsx

pytestmark = pytest.mark.slow
needs_libreoffice = pytest.mark.skipif(not shutil.which("soffice"), reason="LibreOffice is not installed")
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")

LEASE = """<meta charset=utf-8><h1>Lease</h1><ol start=7><li>Term</ol><p>One year.</p>
<ol start=8><li>Rent<ol type=a><li>In cash<li>By card</ol></ol><p>It has 10<sup>2</sup> rooms. 甲方应于每月一日支付</p>
<p>Take 10 <font face=Symbol>m</font>g.</p>"""
ROWS = [
    ["Date", "Details", "Debit", "Credit", "Balance"],
    ["1 May", "Card payment to the shop at the corner of the market square", "12.50", "", "87.50"],
    ["2 May", "Salary", "", "2,400.00", "2,487.50"],
    ["3 May", "Standing order for the rent of the flat and the garage", "900.00", "", "1,587.50"],
    ["4 May", "Refund", "", "5.00", "1,592.50"],
]


def statement(alignment):
    cells = (
        "".join(
            f"<td align={'right' if n > 1 else 'left'} valign={alignment} width={170 if n == 1 else 90}>{text}"
            for n, text in enumerate(row)
        )
        for row in ROWS
    )
    return f"<p>{PROSE}</p><table cellpadding=4>{''.join(f'<tr>{row}' for row in cells)}</table><p>{PROSE}</p>"


def table_in(text):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.split("\n") if line.startswith("|")]
    return [row for row in rows if set(row) != {"---"}]


def converted(source, kind):
    flags = ["--infilter=HTML (StarWriter)"] * (source.suffix == ".html") + [
        "--convert-to",
        kind,
        "--outdir",
        source.parent / "out",
    ]
    profile = f"-env:UserInstallation={(source.parent.parent / 'libreoffice').as_uri()}"
    subprocess.run(["soffice", profile, "--headless", *flags, source], check=True, capture_output=True)
    return source.parent / "out" / f"{source.stem}.{kind}"


def saved(folder, page, kind):
    (folder / "a.html").write_text(page)
    return read_documents(converted(folder / "a.html", kind))[0].text


def printed(folder, page):
    (folder / "a.html").write_text(f"<meta charset=utf-8>{page}")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--no-pdf-header-footer"]
    files = [f"--user-data-dir={folder / 'profile'}", f"--print-to-pdf={folder / 'a.pdf'}", folder / "a.html"]
    subprocess.run(["chromium", *flags, *files], check=True, capture_output=True)
    return read_documents(folder / "a.pdf")[0].text


@needs_libreoffice
@pytest.mark.parametrize("kind", ["docx", "odt", "rtf", "doc", "epub", "pdf"])
def test_a_contract_and_a_statement_in_each_format(tmp_path, kind):
    text = saved(tmp_path, LEASE + statement("top"), kind)
    assert table_in(text) == ROWS
    assert re.search(r"10(<sup>2</sup>|\^2) rooms", text) or kind == "doc"  # There it is only a notice.
    assert "甲方应于每月一日支付" in text
    if kind != "epub":  # LibreOffice writes no lists into a book.
        assert re.findall(r"^\s*(\w)\.\s", text, re.MULTILINE) == ["7", "8", "a", "b"]
    if kind in ("docx", "odt", "rtf"):
        assert "10 µg" in text


@needs_libreoffice
@pytest.mark.parametrize("kind", ["docx", "odt", "rtf", "doc"])
def test_hidden_changed_and_raised_text_in_each_format(tmp_path, kind):
    runs = [
        "<w:r><w:t>Pay:</w:t></w:r><w:r><w:rPr><w:vanish/></w:rPr><w:t>700</w:t></w:r><w:r><w:t>$</w:t></w:r>",
        '<w:del w:id="1" w:author="A"><w:r><w:delText>900</w:delText></w:r></w:del>',
        '<w:ins w:id="2" w:author="A"><w:r><w:t>1400</w:t></w:r></w:ins>',
        '<w:r><w:t>/10</w:t></w:r><w:r><w:rPr><w:vertAlign w:val="superscript"/></w:rPr><w:t>3</w:t></w:r>',
    ]
    (tmp_path / "a.docx").write_bytes(docx(f"<w:p>{''.join(runs)}</w:p>"))
    documents = read_documents(converted(tmp_path / "a.docx", kind))
    shown = "Pay:~~700~~$~~900~~1400/" if kind == "doc" else "Pay:$<del>900</del><ins>1400</ins>/"
    assert documents[0].text == f"{shown}10<sup>3</sup>"
    assert "hidden" in str(documents.notices)


@needs_libreoffice
def test_a_doc_says_what_it_may_misread(tmp_path):
    (tmp_path / "a.html").write_text(LEASE)
    notices = str(read_documents(converted(tmp_path / "a.html", "doc")).notices)
    assert "moved up" in notices
    assert "µ" in notices


@needs_libreoffice
@pytest.mark.parametrize("kind", ["xlsx", "ods", "xls"])
def test_a_spreadsheet_in_each_format(tmp_path, kind):
    def change(book):
        for cell, code in zip(book["A"][2], ["00000", "0", "0.0%", '"$"#,##0.00', "yyyy-mm-dd"], strict=True):
            cell.number_format = code
        book["A"].column_dimensions["B"].hidden = book["A"].row_dimensions[3].hidden = True

    rows = [["Code", "Cost", "Growth", "Price", "Day"], [501, 300, 0.075, "=1200+0.5", 45000], ["Old"]]
    (tmp_path / "a.xlsx").write_bytes(xlsx(change, A=rows))
    path, shown = converted(tmp_path / "a.xlsx", kind), ["00501", "7.5%", "$1,200.50", "2023-03-15"]
    found = [[cell for cell in row if cell] for row in table_in(read_documents(path)[0].text)]
    assert found == [["Code", "Growth", "Price", "Day"], shown]
    if kind == "xlsx":
        assert read_table(path, column="price").rows[0].text == "$1,200.50"


@needs_chromium
@pytest.mark.parametrize("alignment", ["top", "middle", "bottom"])
def test_a_printed_statement_keeps_its_cells(tmp_path, alignment):
    assert table_in(printed(tmp_path, statement(alignment))) == ROWS


@needs_chromium
@pytest.mark.parametrize("alignment", ["left", "justify"])
@pytest.mark.parametrize("columns", [1, 2, 3, 5])
def test_printed_columns_are_prose(tmp_path, columns, alignment):
    style = f"<style>div {{columns: {columns}; text-align: {alignment}}} p::first-letter {{initial-letter: 3}}</style>"
    text = printed(tmp_path, f"{style}<h1>Terms</h1><div><p>{PROSE} {PROSE}</p></div>")
    assert text.split() == f"Terms {PROSE} {PROSE}".split()


@needs_chromium
def test_white_text_is_read_on_a_gradient_and_not_on_white(tmp_path):
    style = "color: white; print-color-adjust: exact"
    page = f"<p style='{style}; background: linear-gradient(navy, teal)'>Seen</p><p style='{style}'>Not seen</p>"
    assert printed(tmp_path, page) == "Seen"


@needs_chromium
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_printed_sidebar_is_not_mixed_into_the_prose(tmp_path, side):
    aside = (
        f"<aside style='float: {side}; width: 30%'>Key facts<br>Founded in 1999<br>Forty staff<br>Two offices</aside>"
    )
    text = " ".join(printed(tmp_path, f"{aside}<p>{PROSE} {PROSE}</p>").split())
    assert "Key facts Founded in 1999 Forty staff Two offices" in text
    assert "|" not in text
