"""Word's documents, as Word shows them."""

import pytest

from tests.documents.samples import docx, paragraph


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def line(*runs):
    return f"<w:p>{''.join(runs)}</w:p>"


def field(settings):
    begin = f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{settings}</w:ffData></w:fldChar></w:r>'
    return f'{begin}<w:r><w:instrText>FORM</w:instrText></w:r><w:r><w:fldChar w:fldCharType="end"/></w:r>'


def row(*cells, before=""):
    return f"<w:tr>{before}{''.join(f'<w:tc>{paragraph(cell)}</w:tc>' for cell in cells)}</w:tr>"


RAISED, SYMBOL = '<w:vertAlign w:val="superscript"/>', '<w:rFonts w:ascii="Symbol"/>'
STYLES = f"""<w:style w:styleId="Power"><w:rPr>{RAISED}</w:rPr></w:style>
<w:style w:styleId="Secret"><w:rPr><w:vanish/></w:rPr></w:style>
<w:style w:styleId="Aside"><w:basedOn w:val="Secret"/></w:style>
<w:style w:styleId="Article"><w:pPr><w:numPr><w:numId w:val="1"/></w:numPr></w:pPr></w:style>"""
LATE_ROW = row("10", "20", before='<w:trPr><w:gridBefore w:val="1"/></w:trPr>')


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        (line(run("a_b *c* &lt;d&gt; [e]")), "a_b *c* <d> [e]"),
        (line(run("10"), run("-", RAISED), run("3", '<w:rStyle w:val="Power"/>')), "10<sup>-3</sup>"),
        (line(run("10 "), run("m", SYMBOL), run("g "), run("³", SYMBOL), run(" 5")), "10 µg ≥ 5"),
        (line('<w:r><w:sym w:font="Wingdings" w:char="F0FE"/></w:r>', run(" Yes")), "☑ Yes"),
        (line(field("<w:checkBox><w:default w:val='0'/><w:checked/></w:checkBox>"), run(" Smoker")), "☒ Smoker"),
        (line(field("<w:checkBox><w:default w:val='1'/><w:checked w:val='0'/></w:checkBox>"), run(" No")), "☐ No"),
        (
            line(field("<w:ddList><w:result w:val='1'/><w:listEntry w:val='A'/><w:listEntry w:val='B'/></w:ddList>")),
            "B",
        ),
        (
            line("<w:r><w:t>555</w:t><w:noBreakHyphen/><w:t>12</w:t><w:tab/><w:t>3</w:t><w:br/><w:t>4</w:t></w:r>"),
            "555-12\t3\n4",
        ),
        (line(f'<w:fldSimple w:instr="DATE">{run("3 March")}</w:fldSimple>'), "3 March"),
        (line(f"<w:r><w:ruby><w:rt>{run('zū')}</w:rt><w:rubyBase>{run('租')}</w:rubyBase></w:ruby></w:r>"), "租"),
        (line(run("Pay "), run("now", "<w:b/>"), run(" ", "<w:b/>"), run("or later")), "Pay **now** or later"),
        (
            f"<w:tbl>{row('名|', '2024', '2025')}<w:sdt><w:sdtContent>{LATE_ROW}</w:sdtContent></w:sdt></w:tbl>",
            "| 名\\| | 2024 | 2025 |\n| --- | --- | --- |\n|  | 10 | 20 |",
        ),
    ],
    ids=range(12),
)
def test_text_is_as_it_is_shown(read, body, shown):
    documents = read("a.docx", docx(body, styles=STYLES))
    assert documents[0].text == shown
    assert documents.notices == []


@pytest.mark.parametrize("properties", ["<w:vanish/>", '<w:rStyle w:val="Aside"/>'])
def test_hidden_text_is_left_out_and_that_is_said(read, properties):
    body = line(run("It is 900."), run(" Go down to 700.", properties), run(" Thanks.", '<w:vanish w:val="0"/>'))
    documents = read("a.docx", docx(body, styles=STYLES))
    assert documents[0].text == "It is 900. Thanks."
    assert documents.notices == ["a.docx: hidden text was left out."]


def test_a_tracked_change_is_marked_as_only_proposed(read):
    body = line("<w:del><w:r><w:delText>900</w:delText></w:r></w:del>", f"<w:ins>{run('14')}{run('00')}</w:ins>")
    documents = read("a.docx", docx(body))
    assert documents[0].text == "<del>900</del><ins>1400</ins>"
    assert "tracked changes" in documents.notices[0]


def test_comments_footnotes_and_headers_are_read(read):
    body = line(run("Rent"), '<w:r><w:footnoteReference w:id="7"/></w:r><w:r><w:commentReference w:id="0"/></w:r>')
    comments = f'<w:comment w:id="0" w:author="Legal">{paragraph("Too low?")}</w:comment>'
    notes = f'<w:footnote w:id="7">{paragraph("Monthly.")}</w:footnote>'
    (document,) = read("a.docx", docx(body, comments=comments, footnotes=notes, header1=paragraph("Acme")))
    assert document.text == "Rent[^1] [Comment by Legal: Too low?]\n\n[^1]: Monthly.\n\n[Page header: Acme]"


def item(number=1, depth=0):
    return (
        f'<w:p><w:pPr><w:numPr><w:ilvl w:val="{depth}"/><w:numId w:val="{number}"/></w:numPr></w:pPr>{run("x")}</w:p>'
    )


def numbering(*levels):
    """Lists 1 and 2 share the definition, and list 3 starts it again."""
    defined = "".join(
        f'<w:lvl w:ilvl="{depth}"><w:start w:val="{start}"/><w:numFmt w:val="{style}"/>'
        f'<w:lvlText w:val="{text}"/></w:lvl>'
        for depth, (start, style, text) in enumerate(levels)
    )
    again = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="1"/></w:lvlOverride>'
    lists = (f'<w:num w:numId="{n}"><w:abstractNumId w:val="0"/>{again * (n == 3)}</w:num>' for n in (1, 2, 3))
    return f'<w:abstractNum w:abstractNumId="0">{defined}</w:abstractNum>{"".join(lists)}'


CLAUSES = (7, "decimal", "%1."), (1, "decimal", "%1.%2"), (1, "lowerLetter", "(%3)")
BY_STYLE = f'<w:p><w:pPr><w:pStyle w:val="Article"/></w:pPr>{run("x")}</w:p>'


@pytest.mark.parametrize(
    ("levels", "body", "labels"),
    [
        (CLAUSES, [item(), item(1, 1), item(1, 2), item(1, 2), item(), item(1, 1)], "7. 7.1 (a) (b) 8. 8.1"),
        (CLAUSES, [item(), paragraph("x"), item(2), item(3), item(3), item(1)], "7. 8. 1. 2. 3."),
        ([(9, "chineseCounting", "第%1条")], [item()] * 3, "第九条 第十条 第十一条"),
        ([(109, "chineseCountingThousand", "%1、")], [item()] * 2, "一百零九、 一百一十、"),
        ([(3, "upperRoman", "Article %1")], [BY_STYLE] * 2, "Article III Article IV"),
        ([(26, "lowerLetter", "%1)")], [item()] * 3, "z) aa) bb)"),
        ([(1, "bullet", "o"), (1, "bullet", "☐")], [item(), item(1, 1)], "- ☐"),
    ],
    ids=range(7),
)
def test_clauses_have_words_own_labels(read, levels, body, labels):
    (document,) = read("a.docx", docx("".join(body), numbering=numbering(*levels), styles=STYLES))
    assert [word for word in document.text.split() if word != "x"] == labels.split()
