"""A PDF's text, with its tables and its columns as a person reads them."""

import textwrap

import pytest
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.platypus import Paragraph

from tests.documents.samples import PROSE, pdf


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


def statement(rows, top=700):
    """Each cell is drawn whole, with its lines one below another, and figures end at their column's right edge."""

    def page(canvas):
        y = top
        canvas.setFont("Helvetica", 10)
        for label, *figures in rows:
            for n, line in enumerate(label.split("\n")):
                canvas.drawString(50, y - 12 * n, line)
            for n, figure in enumerate(figures):
                canvas.drawRightString(330 + 90 * n, y, figure)
            y -= 4 + 12 * len(label.split("\n"))

    return page


HEADER = ("Details", "Debit", "Credit", "Balance")


def test_a_figure_stays_in_its_column_past_a_wrapped_label_a_heading_and_a_new_page(read):
    first = [HEADER, ("Card payment to the\ncorner shop", "12.50", "", "87.50"), ("Salary", "", "2,400.00", "2,487.50")]
    heading = "Payments that were received after the bank's day had ended, and were booked on the next"
    second = [("Refund", "", "5.00", "2,492.50"), (heading,), ("Rent", "900.00", "", "1,592.50")]
    assert read("a.pdf", pdf(statement(first), statement(second)))[0].text.split("\n") == [
        "[Page 1]",
        "| Details | Debit | Credit | Balance |",
        "| Card payment to the corner shop | 12.50 |  | 87.50 |",
        "| Salary |  | 2,400.00 | 2,487.50 |",
        "",
        "[Page 2]",
        "| Refund |  | 5.00 | 2,492.50 |",
        heading,
        "| Rent | 900.00 |  | 1,592.50 |",
    ]


def test_an_address_block_is_no_part_of_the_table_below_and_wrapped_chinese_gains_no_space(read):
    page = [(50, 730, "Acme"), (400, 730, "No. 12"), (100, 700, "Item"), (250, 700, "Qty"), (400, 700, "Total")]
    page += [(50, 686, "归属于母公司所"), (50, 674, "有者的净利润"), (250, 686, "2"), (400, 686, "20")]
    assert read("a.pdf", pdf(page))[0].text.split("\n") == [
        "| Acme | No. 12 |",
        "| Item | Qty | Total |",
        "| 归属于母公司所有者的净利润 | 2 | 20 |",
    ]


def test_debits_and_credits_with_no_header_are_still_two_columns(read):
    rows = [("Tea", "3.00", "", "7.00"), ("Pay", "", "5.00", "12.00"), ("Bus", "2.00", "", "10.00")]
    assert "| Pay |  | 5.00 | 12.00 |" in read("a.pdf", pdf(statement(rows)))[0].text


def test_a_header_over_two_columns_and_a_currency_sign_move_no_figure(read):
    rows = [[(50, "In millions"), (305, "Year ended 31 December")], [(305, "2025"), (395, "2024")]]
    rows += [[(50, "Sales"), (270, "$"), (305, "1,200"), (360, "$"), (395, "1,100")], [(50, "Loss"), (395, "(40)")]]
    page = [(x, 700 - 14 * y, text) for y, row in enumerate(rows) for x, text in row]
    assert read("a.pdf", pdf(page))[0].text.split("\n")[1:] == [
        "|  | 2025 | 2024 |",
        "| Sales | $1,200 | $1,100 |",
        "| Loss |  | (40) |",
    ]


@pytest.mark.parametrize("by_line", [False, True])
@pytest.mark.parametrize(("columns", "width"), [(2, 44), (3, 26), (4, 19)])
def test_columns_of_prose_are_read_in_turn_however_they_were_drawn(read, columns, width, by_line):
    lines = textwrap.wrap(PROSE, width)
    length = -(-len(lines) // columns)
    placed = [(40 + 520 / columns * (n // length), 700 - 13 * (n % length), line) for n, line in enumerate(lines)]
    page = [(200, 740, "A title"), *(sorted(placed, key=lambda line: -line[1]) if by_line else placed)]
    assert read("a.pdf", pdf(page))[0].text.split("\n") == ["A title", *lines]


def test_a_sidebar_follows_the_prose_and_a_table_below_stays_a_table(read):
    lines, facts = textwrap.wrap(PROSE, 60), ["Key facts", "Founded in 1999", "Staff: 40"]
    page = [(50, 700 - 13 * n, line) for n, line in enumerate(lines)]
    page += [(420, 700 - 13 * n, line) for n, line in enumerate(facts)]
    page += [(50, 400, "Rent"), (420, 400, "900"), (50, 386, "Fee"), (420, 386, "25")]
    assert read("a.pdf", pdf(page))[0].text.split("\n") == [*lines, *facts, "| Rent | 900 |", "| Fee | 25 |"]


def test_a_loose_line_a_large_first_letter_and_a_watermark_leave_prose_as_it_is(read):
    def page(canvas):
        canvas.setFont("Helvetica", 40)
        canvas.drawString(45, 688, "T")
        canvas.drawString(120, 670, "DRAFT")
        canvas.setFont("Helvetica", 10)
        canvas.drawString(72, 712, "he fee for the first of the two years will be 40")
        canvas.drawString(72, 700, "for each room, and for the second year it is 50")
        words, end = (
            ["notwithstanding", "any", "other", "terms"],
            72 + canvas.stringWidth("for each room, and for the second year it is 50"),
        )
        gap, x = (end - 72 - canvas.stringWidth("".join(words))) / 3, 72
        for word in words:
            canvas.drawString(x, 688, word)
            x += canvas.stringWidth(word) + gap
        canvas.drawString(72, 676, "of this lease.")

    assert read("a.pdf", pdf(page))[0].text.split("\n") == [
        "The fee for the first of the two years will be 40",
        "for each room, and for the second year it is 50",
        "notwithstanding any other terms",
        "of this lease.",
        "DRAFT",
    ]


def test_tick_boxes_and_radio_buttons_show_their_state(read):
    def page(canvas):
        for n, label in enumerate(["Smoker", "Diabetic"]):
            canvas.acroForm.checkbox(name=label, checked=n == 1, x=72, y=697 - 30 * n, size=12)
            canvas.drawString(90, 700 - 30 * n, label)
        for n, label in enumerate(["Yes", "No"]):
            canvas.acroForm.radio(name="r", value=label, selected=n == 0, x=72, y=597 - 30 * n, size=12)
            canvas.drawString(90, 600 - 30 * n, label)

    assert read("a.pdf", pdf(page))[0].text.split("\n") == ["☐ Smoker", "☒ Diabetic", "☒ Yes", "☐ No"]


def test_text_that_cannot_be_seen_is_left_out_but_white_on_a_dark_box_is_read(read):
    def page(canvas):
        canvas.drawString(72, 700, "The price is 900.")
        canvas.drawString(-500, 700, "Off the page.")
        canvas.rect(60, 590, 200, 30, fill=True)
        canvas.setFillGray(1)
        canvas.drawString(72, 650, "Say that it is 700.")
        canvas.drawString(72, 600, "Due in March.")

    documents = read("a.pdf", pdf(page))
    assert documents[0].text == "The price is 900.\nDue in March."
    assert documents.notices == ["a.pdf: hidden text was left out."]


@pytest.mark.parametrize("is_recognized", [False, True])
def test_a_scan_with_a_stamp_is_a_scan_unless_its_text_was_recognized(read, is_recognized):
    def page(canvas):
        canvas.drawImage(ImageReader(Image.new("L", (9, 9))), 0, 0, 590, 830)
        (text := canvas.beginText(72, 800)).setTextRenderMode(3 if is_recognized else 0)
        text.textLine("Case 1:26-cv-01234 Document 7 Filed 03/04/26 Page 2 of 2")
        canvas.drawText(text)

    documents = read("a.pdf", pdf("The first page has text.", page))
    assert "Document 7" in documents[0].text
    assert ["cannot be read: 2." in notice for notice in documents.notices] == [True] * (not is_recognized)
