"""Excel's workbooks, as Excel shows them."""

import datetime
import io
import zipfile

import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont

from minicpm_edge import read_table
from tests.documents.samples import archive, xlsx


def edited(data, old, new):
    source = zipfile.ZipFile(io.BytesIO(data))
    assert any(old in source.read(name) for name in source.namelist())
    return archive({name: source.read(name).replace(old, new) for name in source.namelist()})


def one_cell(value, code):
    return xlsx(lambda book: setattr(book["A"]["A2"], "number_format", code), A=[["text"], [value]])


def test_a_workbooks_cells_are_as_excel_shows_them(read):
    def change(book):
        book["账"]["A2"].number_format, book["账"]["B2"].number_format = "00000", "0.0%"
        book["Old"].sheet_state = "hidden"

    rows = [["a|b", None, "两\n行"], [501, 0.075, 0.1 + 0.2, datetime.date(2026, 1, 2), "=A2*2", True]]
    assert read("a.xlsx", xlsx(change, 账=rows, Empty=[], Old=[[1]]))[0].text == (
        "## 账\n\n| a\\|b |  | 两 行 |\n| 00501 | 7.5% | 0.3 | 2026-01-02 | =A2*2 | TRUE |\n\n## Old (hidden)\n\n| 1 |"
    )


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (0.075, "0.0%;[Red]-0.0%", "7.5%"),
        (1200.5, '"$"#,##0.00', "$1,200.50"),
        (880, "[$¥-804]#,##0", "¥880"),
        (-1200, '_("$"* #,##0_);_("$"* \\(#,##0\\);_("$"* "-"_);_(@_)', "($1,200)"),
        (-1200, "#,##0;[Red]#,##0", "-1,200"),
        (12, "0.0公斤", "12.0公斤"),
        (12, '0 "days"', "12 days"),
        (12, "0 kg", "12 kg"),
        (5551234, "000-0000", "555-1234"),
        (0.5, "# ?/?", "1/2"),
        (12345, "0.00E+00", "1.23E+04"),
        (45000, "yyyy年m月d日", "2023-03-15"),
        (45000, '[DBNum1][$-804]yyyy"年"m"月"d"日";@', "2023-03-15"),
        (45000, "[$-411]ge.m.d", "2023-03-15"),
        (45000, "[$-F800]dddd\\,\\ mmmm\\ dd\\,\\ yyyy", "2023-03-15"),
        (45000.5, "d/m/yy h:mm AM/PM", "2023-03-15 12:00:00"),
        (1.5, "[h]:mm", "36:00:00"),
        (12345678901234567, "General", "1.23456789012346e+16"),
        (7, ";;;", ""),
    ],
)
def test_a_number_has_its_format_in_a_document_and_in_a_table(read, value, code, shown):
    assert read("a.xlsx", one_cell(value, code))[0].text.endswith(f"| {shown or 'text'} |")
    assert [row.text for row in read_table("a.xlsx", column="text").rows] == [shown] * bool(shown)


@pytest.mark.parametrize("number", [31, 57, 58])
def test_a_date_in_a_format_that_only_asian_excel_knows(read, number):
    data = edited(one_cell(45000, "mm-dd-yy"), b'numFmtId="14"', b'numFmtId="%d"' % number)
    assert read("a.xlsx", data)[0].text.endswith("| 2023-03-15 |")


def test_dates_that_count_from_1904_and_the_strict_format(read):
    data = edited(one_cell(45000, "mm-dd-yy"), b"<workbookPr/", b'<workbookPr date1904="1"/')
    strict = edited(data, b"schemas.openxmlformats.org/spreadsheetml/2006/", b"purl.oclc.org/ooxml/spreadsheetml/")
    assert read("a.xlsx", strict)[0].text.endswith("| 2027-03-16 |")


def test_a_power_and_an_escaped_line_break(read):
    power = CellRichText("10", TextBlock(InlineFont(vertAlign="superscript"), "6"))
    assert read("a.xlsx", xlsx(A=[[power, "12_x000D_34"]]))[0].text.endswith("| 10<sup>6</sup> | 12 34 |")


def test_hidden_rows_and_columns_are_left_out_of_a_document_but_not_lost_from_a_table(read):
    def hide(book):
        book["A"].column_dimensions["B"].hidden = book["A"].row_dimensions[3].hidden = True

    documents = read("a.xlsx", xlsx(hide, A=[["Item", "Cost", "Price"], ["Tea", 300, 900], ["Old", 1, 2]]))
    assert documents[0].text == "## A\n\n| Item | Price |\n| Tea | 900 |"
    assert documents.notices == ["a.xlsx: hidden rows and columns were left out."]
    assert [row.cells for row in read_table("a.xlsx", column="item").rows] == [["Tea", "300", "900"], ["Old", "1", "2"]]


def test_rows_keep_their_own_numbers_across_batches(read):
    def as_percentages(book):
        for (cell,) in book["A"].iter_rows():
            cell.number_format = "0%"

    read("a.xlsx", xlsx(as_percentages, A=[["text"], *([n / 100] for n in range(700))]))
    assert [row.text for row in read_table("a.xlsx", column="text").rows] == [f"{n}%" for n in range(700)]
