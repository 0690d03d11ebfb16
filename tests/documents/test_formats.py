"""Web pages, rich text, mail, slides and books as text, and what is said of a file that has none to give."""

import io
import struct
import zlib
from email.message import EmailMessage

import pptx
import pytest

from minicpm_edge import InputError, read_documents
from tests.documents.samples import archive, docx, paragraph, pdf
from tests.terminal import run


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


@pytest.mark.parametrize(
    ("page", "shown"),
    [
        ("<header>No. 12</header><main>34 items</main><footer>56</footer>", "No. 12\n\n34 items\n\n56"),
        ("<div style='display: flex'><span>12</span><span>34</span></div><b>20</b><i>24</i>", "12 34\n\n**20***24*"),
        ("<style>.a{display:none} .a.b{display:inline}</style>1<i class=a>2</i><u class='a b'>3</u><p hidden>4", "13"),
        ("<style>body{display:none} @media print{p{display:none}}</style><p>Seen", "Seen"),
        ("<input type=checkbox checked> A <input type=radio> B <select><option>1<option selected>2", "☒ A ☐ B 2"),
        ("<ol type=a start=2><li>x<li value=7>y<ol type=i><li>z</ol></ol>", "b. x\ng. y\n  i. z"),
        (
            "<math><mfrac><mn>37</mn><mn>52</mn></mfrac></math> 10<span style='vertical-align:super'>6",
            "37/52 10<sup>6</sup>",
        ),
    ],
    ids=range(7),
)
def test_a_page_is_as_a_browser_shows_it(read, page, shown):
    assert [line.split() for line in read("a.html", page)[0].text.split("\n")] == [
        line.split() for line in shown.split("\n")
    ]


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        (r"\f0 \'d1\'ba\'e9F \u-10179?\u-8704?", "押镕 😀"),
        (r"10{\super 6} H\sub 2\nosupersub O", "10<sup>6</sup> H<sub>2</sub>O"),
        (r"{\deleted 900}{\revised 950}{\v  or 700}", "<del>900</del><ins>950</ins>"),
        (r"10 {\f1 m}g", "10 µg"),
        (r"a{\pict\bin3 }{\}b", "ab"),
        (r"{\field{\*\fldinst FORMCHECKBOX{\*\formfield{\fftype1\ffres1}}}{\fldrslt}} Yes", "☒ Yes"),
        (r"\trowd\cellx1\cellx2\intbl {a\par}\cell b\cell\row", "| a | b |\n| --- | --- |"),
        ("One\\\nTwo", "One\n\nTwo"),
    ],
    ids=range(8),
)
def test_rich_text_even_under_another_name(read, body, shown):
    fonts = r"{\fonttbl{\f0\fnil\fcharset134 Song;}{\f1\froman\fcharset2{\*\panose 05}Symbol;}}"
    assert read("a.doc", rf"{{\rtf1\ansi{fonts}{body}}}")[0].text == shown


def test_a_mail_is_decoded_and_its_attachments_are_named(read):
    mail = EmailMessage()
    mail["From"], mail["Subject"] = "billing@example.com", "三月的租金"
    mail.set_content("See the page.")
    mail.add_alternative("<p>押金镕 <b>900</b></p>", subtype="html", charset="gbk", cte="base64")
    mail.add_attachment(b"%PDF-", maintype="application", subtype="pdf", filename="lease.pdf")
    documents = read("a.eml", bytes(mail).replace(b'"gbk"', b'"gb2312"'))
    assert documents[0].text.split("\n\n") == [
        "From: billing@example.com\nSubject: 三月的租金",
        "押金镕 **900**",
        "[Attachment, not read: lease.pdf]",
    ]
    assert "lease.pdf was not read" in documents.notices[0]


def test_slides_have_their_numbers_and_their_notes(read):
    deck = pptx.Presentation()
    for title in ("Sales", "Old"):
        (slide := deck.slides.add_slide(deck.slide_layouts[1])).shapes.title.text = title
    slide.element.set("show", "0")
    (line := deck.slides[0].placeholders[1].text_frame.paragraphs[0]).text = "10"
    (power := line.add_run()).text = "6"
    power.font._element.set("baseline", "30000")
    deck.slides[0].notes_slide.notes_text_frame.text = "Pause here."
    deck.save(out := io.BytesIO())
    assert read("a.pptx", out.getvalue())[0].text.split("\n\n") == [
        "[Slide 1]",
        "## Sales",
        "- 10<sup>6</sup>",
        "> [Speaker notes]\n> Pause here.",
        "[Slide 2, hidden]",
        "## Old",
    ]


def book(**more):
    chapters = {"b.xhtml": "<h1>One</h1><p>10<sup class='x'>2</sup></p>", "a.xhtml": "<p>Two</p>"}
    items = "".join(f'<item id="{name}" href="{name}" media-type="application/xhtml+xml"/>' for name in chapters)
    spine = "".join(f'<itemref idref="{name}"/>' for name in chapters)
    return archive(
        {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": '<container xmlns="urn:oasis:names:tc:opendocument:xmlns:container">'
            '<rootfiles><rootfile full-path="c.opf"/></rootfiles></container>',
            "c.opf": f'<package xmlns="http://www.idpf.org/2007/opf"><manifest>{items}</manifest><spine>{spine}</spine></package>',
            **{
                name: f'<html xmlns="http://www.w3.org/1999/xhtml"><body>{text}</body></html>'
                for name, text in chapters.items()
            },
            **{f"META-INF/{name}.xml": text for name, text in more.items()},
        }
    )


def test_a_book_is_read_in_its_own_order(read):
    assert read("a.epub", book())[0].text == "# One\n\n10<sup>2</sup>\n\nTwo"


def test_the_files_of_a_folder_share_a_notice(tmp_path):
    for n in range(5):
        (tmp_path / f"{n}.html").write_text("<p>Seen</p><p hidden>Not seen</p>")
    assert read_documents(tmp_path).notices == ["0.html, 1.html, 2.html and 2 more: hidden text was left out."]


def test_a_dry_run_shows_the_message_and_its_tokens_and_needs_no_weights(babbler, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/tokenizer.json").write_bytes((babbler.target / "tokenizer.json").read_bytes())
    (tmp_path / "a.docx").write_bytes(docx(paragraph("Rent")))
    done = run("run", "--dry-run", "-m", "model", "-f", "a.docx", "When?")
    assert done.stdout == "a.docx:\n```\nRent\n```\n\nWhen?\n"
    assert [" ".join(line.split()) for line in done.stderr.splitlines()] == [
        "20 tokens a.docx",  # The tokenizer has one token for each byte.
        "5 tokens the prompt",
        "27 tokens in all",
    ]


def lying_about_its_size():
    data = bytearray(docx(" " * 40_000_000))
    struct.pack_into("<I", data, data.index(b"PK\x01\x02") + 24, 1000)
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
        ("a.xls", lambda: b"\xd0\xcf\x11\xe0\0", "damaged"),
        ("a.pages", lambda: archive({"Index/Document.iwa": ""}), "Save it as PDF"),
        ("a.epub", lambda: book(encryption='<e><CipherReference URI="a.xhtml"/></e>'), "copy-protected"),
        ("a.xlsx", lambda: archive({"xl/workbook.xml": "<c/>" * 5_000_000}), "limit of 2,000,000 tags"),
        ("a.html", lambda: b"<table><tr>" + b"<td rowspan=9 colspan=999>" * 300 + b"<tr><td>", "tags"),
        ("a.rtf", lambda: rb"{\rtf1 {\b cut", "damaged"),
        ("a.html", lambda: b"<div>" * 5000 + b"x", "nested too deeply"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(read, name, make, told):
    with pytest.raises(InputError, match=f"^{name.partition(':')[0]} .*{told}"):
        read(name, make())
