"""What people post: the conditions, the summary, several models, quality and comparisons."""

import csv
import io
import json
import platform

import pytest

from minicpm_edge import InputError
from minicpm_edge.benchmark import machine
from minicpm_edge.benchmark.arms import ReplyTiming
from minicpm_edge.benchmark.conditions import heading
from minicpm_edge.benchmark.questions import read_questions
from minicpm_edge.benchmark.report import as_csv, comparison, report
from minicpm_edge.benchmark.results import Sample, read_results
from minicpm_edge.runtime import loading
from tests.pairs import DATA
from tests.terminal import invoke, run


@pytest.fixture
def saved():
    return lambda: read_results(DATA / "bench-v1.json")[0]


def timed(result, decode_seconds):
    """A prompt of 1,000 tokens read in half a second, and 21 tokens written."""
    for arm, seconds, cached in (
        ("draft on", decode_seconds, 0),
        ("draft off", 1, 0),
        ("draft on", decode_seconds, 990),
    ):
        timing = ReplyTiming(
            tokens=[1] * 21,
            prompt_tokens=1000,
            cached_tokens=cached,
            first_token_seconds=0.001 if cached else 0.5,
            decode_seconds=seconds,
            waits=[0.02 if cached else 0.002] * 20,
            peak_bytes=0 if cached else 3_210_000_000,
        )
        result.samples.insert(
            0,
            Sample(phase="depth", arm=arm, trial=-cached, sampling="greedy", kind="1000", at_seconds=0, timing=timing),
        )
    return result


def test_the_summary_comes_first_and_its_figures_are_right(saved):
    first = report([timed(saved(), 0.4)], details=False).tables[0]
    assert first.title == "Summary"
    assert first.rows[0] == ["1000", "2,000", "50.0", "0.50", "11.0", "20.0", "3.21"]


def test_a_report_has_one_figure_for_the_drafts_gain(saved):
    result = timed(saved(), 0.4)
    result.samples = result.select(phase="depth", kind="1000")
    tables = report([result], details=False).tables
    (gain,) = [
        row[table.header.index("draft's gain")]
        for table in tables
        if "draft's gain" in table.header
        for row in table.rows
    ]
    assert gain == "2.50x"


def test_a_comparison_names_what_differs_and_takes_ratios_to_the_first(saved):
    results = [timed(saved(), 0.4), timed(saved(), 0.2), saved()]
    results[1].machine["chip"], results[2].settings["max_tokens"] = "Apple M9", 7
    lines, (differences, summary, *_) = comparison(results, ["a.json", "b.json", "c.json"])
    assert [row[0] for row in differences.rows] == ["chip", "reply length"]
    assert (differences.rows[0][2], differences.rows[1][3]) == ("Apple M9", "up to 7 tokens")
    assert "chip" not in " ".join(lines)
    assert ["1000", "decode tokens/s", "50.0", "100.0", "2.00x", "-", "-"] in summary.rows


def test_csv_has_plain_numbers_and_no_formulas(saved):
    result = timed(saved(), 0.4)
    result.model["model"] = '=cmd|"x",y'
    row = next(csv.DictReader(io.StringIO(as_csv([result], details=False))))
    assert (row["table"], row["prefill tokens/s"], row["ITL p95, ms"]) == ("Summary", "2000", "20")
    assert (row["model"], row["chip"]) == ('\'=cmd|"x",y', result.machine["chip"])


def test_a_macs_conditions(saved, monkeypatch):
    outputs = {
        "-n machdep.cpu.brand_string": "Apple M4 Pro",
        "-rc AGXAccelerator -d 1": '  "model" = "Apple M4 Pro"\n  "gpu-core-count" = 20\n',
        "-g batt": "Now drawing from 'Battery Power'\n",
        "-g": " sleep 1\n lowpowermode         1\n",
        "-g com.apple.system.thermalpressurelevel": "com.apple.system.thermalpressurelevel 0",
    }
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(machine, "_output", lambda program, *arguments: outputs.get(" ".join(arguments), ""))
    result = saved()
    result.machine = machine.describe_machine() | {"thermal_after": "heavy"}
    lines = heading([result])
    assert all(part in lines[0] for part in ("chip: Apple M4 Pro", "GPU cores: 20"))
    assert lines[1].startswith(
        "power source: Battery Power; power mode: low power; thermal state: nominal, then heavy; date: 2"
    )


def test_several_builds_their_quality_and_their_questions(scripted, tmp_path):
    pair, file = scripted(["It is ", "4", "."]), tmp_path / "sums.csv"
    runaway = scripted(["It is ", "4", " or "], cycle_from=1)
    invoke("convert", pair.target, tmp_path / "narrow", "--no-calibrate", "--no-report")
    file.write_text("question,answer\n2+2?,4\n2+3?,5\n8/2?,4.0\n")
    models = [flag for model in (tmp_path / "narrow", pair.target, runaway.target) for flag in ("--model", model)]
    asked = ["--only", "quality", "--questions", file, "--answer-tokens", 20, "--cool-down", 0.01]
    done = run("bench", *models, "--draft", "none", *asked, "--csv", "--out", tmp_path / "all.json")
    narrow, _, looping = rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert [(row["right"], row["ran away"]) for row in rows] == [("0.666667", "0"), ("0.666667", "0"), ("0", "1")]
    result = read_results(tmp_path / "all.json")[0]
    seconds = sum(answer["seconds"] for answer in result.answers)
    assert (float(narrow["seconds a right answer"]), looping["seconds a right answer"]) == (
        pytest.approx(seconds / 2, rel=1e-4),
        "",
    )
    assert result.fidelity["against"] == "target (16-bit)"
    assert result.complete
    assert float(narrow["KL divergence"]) >= 0
    assert done.stderr.count("Cooling down") == 2
    assert str(tmp_path) not in (tmp_path / "all.json").read_text()
    shown = invoke("bench", "--show", tmp_path / "all.json", "--markdown", "--plot", tmp_path / "all.png")
    assert all(part in shown for part in ("| build | 4-bit", "| target (2) |", "67% (2 of 3)"))
    assert "not a model's name" in run("bench", "--model", pair.target, "--model", "8bits", code=1).stderr


def test_depths_get_their_own_context(babbler, monkeypatch, capsys):
    monkeypatch.setattr(loading, "physical_memory", lambda: 0)  # The default context is then 4,096.
    monkeypatch.setattr("minicpm_edge.benchmark.run.physical_memory", lambda: 0)
    flags = ["bench", *babbler.flags, "--quick", "--only", "depths", "--max-tokens", 2, "--csv"]
    assert next(csv.DictReader(io.StringIO(invoke(*flags, "--depths", 4200))))["prompt tokens"] == "4200"
    monkeypatch.setattr("minicpm_edge.benchmark.run.token_bytes", lambda *_: 10**12)
    invoke(*flags)
    assert "shorter --depths" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            "Half of 36.\n#### 1,018",
            ["36/2 = 18, so $1018.", "The answer is **1,018.00**, in 3 steps"],
            ["1018 or 5", "11018", "-1018"],
        ),
        (0.5, ["So \\boxed{\\frac{1}{2}}, as 2 x 3 = 6", "答案是0.5。共3步"], ["5", ""]),
        (0, ["3-3 = 0"], ["10"]),
        (-3, ["x = \u22123"], ["5-3"]),
        ("B", ["A fair guess is B.", "B. A cat", "Answer: (B), not C"], ["Between B and C, take C", "Bob"]),
        (True, ["Yes, and no doubt."], ["No. Yes would be wrong."]),
        (["Paris", "巴黎"], ["It is paris.", "首都是巴黎市"], ["Parisian", "Not Paris. The answer is Lyon"]),
    ],
)
def test_grading(tmp_path, answer, right, wrong):
    (tmp_path / "q.jsonl").write_text(json.dumps({"question": "?", "answer": answer}))
    (question,) = read_questions(tmp_path / "q.jsonl")
    assert [reply for reply in right + wrong if question.is_answered_by(reply)] == right


def test_files_of_questions(tmp_path):
    path = tmp_path / "q.csv"
    path.write_text('My quiz, 2026\n\nQuestion;Answer\n"Why; é,\nand how?";So\n;\n', encoding="utf-16", newline="\r\n")
    assert [(q.prompt.messages[0]["content"], q.answers) for q in read_questions(path)] == [
        ("Why; é,\nand how?", ("So",))
    ]
    for text, complaint in (
        ("question,answer\nWhy?,\n", "Row 2"),
        ("question,answer\nWhy, then?,So\n", "more cells"),
        ("a,b\n1,2\n", "no column"),
        ("question,answer\n", "no questions"),
    ):
        path.write_text(text)
        with pytest.raises(InputError, match=complaint):
            read_questions(path)
    (path := tmp_path / "mmlu.jsonl").write_text('{"question": "Which?", "choices": ["x", "y"], "answer": 1}')
    (question,) = read_questions(path)
    assert "B. y" in question.prompt.messages[0]["content"]
    assert question.answers == ("B",)
