"""Tables as people save them, and as we write them."""

import csv
import io

import pytest

from minicpm_edge import InputError, Row, Table, read_table
from tests.documents.samples import xlsx

SAID = 'Café, "très"\nbien; merci à tous, c’était génial'
QUOTED = '"' + SAID.replace('"', '""') + '"'


def table_in(tmp_path, name, data):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_table(tmp_path / name, column="TEXT")


@pytest.mark.parametrize(
    ("name", "data", "numbers"),
    [
        ("t.csv", f"id,Text\n007,{QUOTED}\n8,\n", [2, 3]),
        ("t.csv", f"\ufeffsep=;\nText;;\n\nid;Text;\n007;{QUOTED};\n;;\n8\n".replace("\n", "\r\n"), [5, 7]),
        ("t.txt", f"id\tText\n007\t{QUOTED}\n8\t\n".encode("utf-16"), [2, 3]),
        ("t.csv", f"id;Text\r007;{QUOTED}\r8;", [2, 3]),
        ("t.xlsx", xlsx(Notes=[["Read me"]], Data=[["Title"], [], ["id", "Text"], ["007", SAID], [8]]), [4, 5]),
    ],
    ids=range(5),
)
def test_however_it_was_saved_it_has_the_same_rows(tmp_path, name, data, numbers):
    as_saved = SAID.replace("\n", "\r\n") if "\r\n" in str(data) else SAID
    rows = [Row(numbers[0], ["007", as_saved], SAID), Row(numbers[1], ["8", ""], "")]
    assert table_in(tmp_path, name, data) == Table(["id", "Text"], rows)


@pytest.mark.parametrize(
    ("name", "data", "texts"),
    [
        ("t.jsonl", '{"text": "a", "n": 1}\n\n{"n": 2}\n{"text": [1]}', ["a", "", "[1]"]),
        ("t.csv", "text\na, b\nc", ["a, b", "c"]),
        ("t.tsv", 'id\ttext\n1\t"Wow" he said\n2\t5" nail', ['"Wow" he said', '5" nail']),
        ("t.csv", f"id,text\n1,{'x' * 200_000}", ["x" * 200_000]),
    ],
    ids=range(4),
)
def test_odd_tables(tmp_path, name, data, texts):
    assert [row.text for row in table_in(tmp_path, name, data).rows] == texts


@pytest.mark.parametrize(
    ("name", "data", "told"),
    [
        ("t.csv", "Title\nid;body\n1;a", "no column named 'TEXT'. Choose from 'id', 'body'"),
        ("t.csv", "", "no rows"),
        ("t.csv", "id,kind,body\n1,image,a\n2,text,b\n3,text,c", "Choose from 'id', 'kind', 'body'"),
        ("t.csv", "text,Text\na,b", "2 columns named"),
        ("t.csv", "id,text\n1,a\n2,b, c", "Row 3 .* more cells"),
        ("t.csv", 'id,text\n1,"open\n2,b\n', "Row 2 .* Close its quotes"),
        ("t.jsonl", '{"text": 1}\n2', "Line 2 .* not a JSON object"),
        ("t.xlsx", xlsx(A=[["text"]], B=[["text"]]), "sheets A, B"),
    ],
    ids=range(8),
)
def test_what_is_ambiguous_is_refused_with_its_cause(tmp_path, name, data, told):
    with pytest.raises(InputError, match=told):
        table_in(tmp_path, name, data)


def test_no_written_cell_is_a_formula_and_no_column_is_written_over():
    write = Table(["=a", "Answer"], []).writer(out := io.StringIO(), "answer", "n")
    write(Row(2, ["-1.5", " =1+1"], ""), "@x", -2)
    write(Row(3, ["-1+1", "+49"], ""))
    assert list(csv.reader(io.StringIO(out.getvalue()))) == [
        ["'=a", "Answer", "answer_2", "n"],
        ["-1.5", "' =1+1", "'@x", "-2"],
        ["'-1+1", "+49", "", ""],
    ]
