"""`run --each` on tables: what is read, and what comes back."""

import csv
import io
import json
import sys

import click
import pytest

from minicpm_edge import InputError
from minicpm_edge.cli.main import commands
from tests.terminal import invoke, run

OWN = ["+44 20 7946 0000", "+1 (555) 010-0000", "-", "- an item", "@ana", "\u202bשלום\u202c", "a\r\nb", "=", "-5%"]
FORMULAS = ["=1+1", "+cmd|' /C calc'!A0", "@SUM(A1)", "-2+3", " +A1", "-HYPERLINK (1)"]


def table(tmp_path, *rows):
    with open(tmp_path / "t.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return ["run", "--each", "--input", tmp_path / "t.csv"]


def test_what_all_rows_share_is_read_once(yes, tmp_path):
    each = table(tmp_path, ["text"], *([f"{n} is a row"] for n in range(20)))
    schema = json.dumps({"const": 1, "description": "A long description. " * 10})
    lines = invoke(*each, *yes.flags, "--column", "text", "--json", "--schema", schema, "Label it. " * 60)
    stats = [json.loads(line)["stats"] for line in lines.splitlines()]
    assert min(own["prompt_tokens"] for own in stats) > 800
    assert sum(own["prompt_tokens"] - own["cached_tokens"] for own in stats) < 900 + 20 * 40


def test_own_cells_come_back_as_they_were_and_one_that_could_run_is_guarded_and_counted(yes, tmp_path):
    each = table(tmp_path, ["text", "note"], *(["a", cell] for cell in OWN + FORMULAS))
    done = run(*each, *yes.flags, "--column", "text", "--csv")
    _, *rows = csv.reader(io.StringIO(done.stdout, newline=""))
    assert [row[1] for row in rows] == OWN + [f"'{cell}" for cell in FORMULAS]
    assert "6 cells of the table could run" in done.stderr


def test_a_cut_answer_is_no_value(babbler, tmp_path):
    each = [*table(tmp_path, ["text"], ["a"]), *babbler.flags, "--column", "text", "--max-tokens", 3]
    done = run(*each, "--csv", "--choices", "billing,praise", code=1)
    assert done.stdout.splitlines() == ["text,answer", "a,"]
    assert "Row 2: The answer was cut off" in done.stderr
    assert invoke(*each, "--choices", "billing,praise").startswith("error: ")
    assert "text" not in json.loads(invoke(*each, "--json", "--regex", "a{9}"))


def test_several_columns_are_all_given_and_no_cell_is_lost_to_a_name_that_repeats(engine, babbler, tmp_path):
    each = table(tmp_path, ["Subject", "x", "x", "Message"], ["Hi", "1", "2", "Help"])
    flags = ["--column", "subject", "--column", "message", "--json", "--max-tokens", 1]
    result = json.loads(invoke(*each, *babbler.flags, *flags))
    assert result["cells"] == {"Subject": "Hi", "x": "1", "x_2": "2", "Message": "Help"}
    assert result["stats"]["prompt_tokens"] == engine.count_tokens("Subject: Hi\nMessage: Help")


@pytest.mark.parametrize("named", [False, True])
def test_it_never_reads_its_own_output(tmp_path, monkeypatch, named):
    (file := tmp_path / "lines.txt").write_text("a\n")
    with open(file) as reading, open(file, "a") as writing, monkeypatch.context() as patched:
        patched.setattr(sys, "stdin", reading)
        patched.setattr(sys, "stdout", writing)
        with pytest.raises(InputError, match="also standard output"):
            commands.main(["run", "--each", "--offline", *["--input", str(file)] * named], standalone_mode=False)


@pytest.mark.parametrize(
    ("words", "pointer"),
    [
        (["run", "demo", "hello"], "run -m demo hello"),
        (["run", "minicpm5:latest"], "run -m minicpm5"),
        (["list"], "minicpm-edge models"),
        (["ps"], "service status"),
        (["stop", "demo"], "service stop"),
    ],
)
def test_ollamas_words_get_a_pointer_to_ours(words, pointer):
    with pytest.raises(click.UsageError, match=pointer):
        invoke(*words)
