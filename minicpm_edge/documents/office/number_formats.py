"""Numbers as a spreadsheet shows them, with dates in ISO form.

anydoc knows Excel's format codes, but offers them only as part of reading a whole workbook, which takes it a hundred
times the memory of the cells. So we read the sheets ourselves, and hand it their numbers a batch at a time.
"""

import re
from collections.abc import Sequence
from xml.sax.saxutils import quoteattr

import anydoc

from minicpm_edge.documents.office.archives import Element, zipped

_DATE, _TIME, _DATE_AND_TIME, _DURATION, _FIRST_CUSTOM = 14, 21, 22, 46, 164
# These built-in formats depend on the region. A few are dates in one region and times in another.
REGIONAL_DATES = dict.fromkeys([*range(27, 37), *range(50, 59)], _DATE) | dict.fromkeys([32, 33], _TIME)
REGIONAL_DATES |= dict.fromkeys([34, 35, 55, 56, *range(71, 82)], _DATE_AND_TIME)
# Excel writes these out with its own currency. A library that leaves them out means dollars.
_MONEY: dict[int, int | str] = {41: 37, 43: 39} | dict.fromkeys([5, 6, 42], "$#,##0;($#,##0)")
_MONEY |= dict.fromkeys([7, 8, 44], "$#,##0.00;($#,##0.00)")
_LITERALS = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]|general|[ap]m/pm|e[+-]', re.IGNORECASE)
_MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
_LINKS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
# A built-in format's id, or a format code.
NumberFormat = int | str


def _simplified(code: str) -> NumberFormat:
    """anydoc shows a plain number for a code that has a part it does not know, such as an era or unquoted Chinese."""
    letters = _LITERALS.sub("", code).lower()
    if not re.search("[0#?]", re.sub(r"s\.0+", "s", letters)) and re.search("[ymdhs]|aaa", letters):
        if not re.search("[hs]", letters):
            return _DATE
        return _DURATION if "[" in letters else _DATE_AND_TIME if re.search("[yd]", letters) else _TIME
    sections = re.sub(r"(?i)\[(DBNum|NatNum)\d*\]", "", code).split(";")
    # A loss that is shown only by its colour needs a sign.
    if sections[1:] and re.sub(r"\[[A-Za-z ]+\d*\]", "", sections[1]).strip() == sections[0].strip() != "":
        sections[1] = f"-{sections[0]}"
    # A unit may be written without its quotes.
    quoted = r'(?i)("[^"]*"|\[[^\]]*\]|[\\_*].|general|e[+-])|([^\x00-\x7f]+|[a-z]+)'
    return re.sub(quoted, lambda part: part[1] or f'"{part[2]}"', ";".join(sections))


def formats_of(styles: Element) -> list[NumberFormat]:
    """The format of each cell style. It is 0 for General."""
    codes = {each.get("numFmtId"): each.get("formatCode", "") for each in styles.iterfind("{*}numFmts/{*}numFmt")}
    known: dict[str | None, NumberFormat] = {str(old): new for old, new in {**REGIONAL_DATES, **_MONEY}.items()}
    known |= {key: 0 if code.lower() in ("general", "@", "") else _simplified(code) for key, code in codes.items()}
    keys = (each.get("numFmtId", "0") for each in styles.iterfind("{*}cellXfs/{*}xf"))
    return [known[key] if key in known else 0 if key == "49" else int(key) for key in keys]


def formatted(numbers: Sequence[tuple[float, NumberFormat]], from_1904: bool) -> list[str]:
    styles = {each: index for index, each in enumerate(dict.fromkeys([0, *(each for _, each in numbers)]))}
    ids = {each: each if isinstance(each, int) else _FIRST_CUSTOM + index for each, index in styles.items()}
    codes = (f'<numFmt numFmtId="{ids[each]}" formatCode={quoteattr(each)}/>' for each in ids if isinstance(each, str))
    uses = (f'<xf numFmtId="{number}"/>' for number in ids.values())
    # The zeros keep the rows in place if a format shows nothing for the first or the last number.
    rows = (f'<row><c s="{styles[each]}"><v>{number}</v></c></row>' for number, each in [(0, 0), *numbers, (0, 0)])
    book = {
        "xl/workbook.xml": f'<workbook {_MAIN} xmlns:r="{_LINKS}"><workbookPr date1904="{from_1904:d}"/>'
        '<sheets><sheet r:id="1"/></sheets></workbook>',
        "xl/_rels/workbook.xml.rels": '<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/'
        f'relationships"><Relationship Id="1" Type="{_LINKS}/worksheet" Target="sheet.xml"/></Relationships>',
        "xl/styles.xml": f"<styleSheet {_MAIN}><numFmts>{''.join(codes)}</numFmts>"
        f"<cellXfs>{''.join(uses)}</cellXfs></styleSheet>",
        "xl/sheet.xml": f"<worksheet {_MAIN}><sheetData>{''.join(rows)}</sheetData></worksheet>",
    }
    table = anydoc.to_document(zipped(book), "xlsx").blocks[0].table
    assert table
    cells = (row[0].cell.blocks if row and row[0].cell else [] for row in table.grid[1:-1])
    return [" ".join((cell[0].content[0].text or "").split()) if cell and cell[0].content else "" for cell in cells]
