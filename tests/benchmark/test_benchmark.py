import json
import re
import sys

import numpy as np
import pytest

from minicpm_edge import InputError
from minicpm_edge.benchmark.arms import Task, in_rotating_order
from minicpm_edge.benchmark.probes import first_difference, near_tie_width
from minicpm_edge.benchmark.prompt_files import read_prompts
from minicpm_edge.benchmark.results import read_results
from minicpm_edge.benchmark.speculation_tables import speculation_tables
from minicpm_edge.benchmark.statistics import estimate, percentile
from minicpm_edge.kernels.cpu.cores import thread_count
from minicpm_edge.kernels.cpu.kernels import CpuKernels
from tests.pairs import DATA, inside
from tests.terminal import invoke, run


def titles(markdown):
    return re.findall("### (.*)", markdown)


@pytest.mark.long
def test_a_run_its_report_its_plot_and_a_comparison(babbler, tmp_path, monkeypatch):
    (tmp_path / "random.py").write_text("raise SystemExit('the current folder ran')")
    monkeypatch.chdir(tmp_path)
    flags = ["--quick", "--max-tokens", 12, "--depths", "64,200", "--sustained", 0.01, "--precision", "float32"]
    done = run(
        "bench",
        *babbler.flags,
        *flags,
        "--concurrency",
        "1,3",
        "--json",
        "--details",
        "--out",
        tmp_path / "a.json",
        "--plot",
        tmp_path / "a.png",
    )
    assert json.loads(done.stdout) == json.loads((tmp_path / "a.json").read_text())
    assert str(babbler.target) not in done.stdout
    assert "mlx-lm run as: float32" in done.stderr
    (result,) = read_results(tmp_path / "a.json")
    assert result.complete
    assert result.differences == []
    assert result.compared == 15
    assert set(result.footprints) == {"draft on", "draft off", "mlx-lm"}
    assert {sample.timing.cached_tokens for sample in result.select(phase="decode")} == {0}
    assert [sample.timing.cached_tokens > 50 for sample in result.select(phase="warm")] == [True] * 9
    assert {sample.timing.prompt_tokens for sample in result.select(phase="depth")} == {64, 200}
    assert all(
        title in done.stderr
        for title in ("Latency", "Several requests at once", "each draft token", "Sustained", "in one pass")
    )
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert [s.timing.cached_tokens > 0 for s in result.select(phase="depth", arm="draft on")] == [False, True, True] * 2
    peaks = [s.timing.peak_bytes for s in result.select(phase="depth", arm="draft on") if not s.timing.cached_tokens]
    assert min(peaks) > 2 * (babbler.target / "model.safetensors").stat().st_size  # In float32.
    everything = invoke("bench", "--show", tmp_path / "a.json", "--details", "--markdown")
    compared = invoke("bench", "--compare", *[tmp_path / "a.json"] * 3, "--markdown")
    assert titles(compared) == titles(everything)
    assert set(re.findall(r"\| (\S+) \|\n", compared)) == {"---", "1.00x", "-"}
    assert titles(invoke("bench", "--show", tmp_path / "a.json", "--markdown")) == [
        "Summary",
        "Decoding, tokens a second",
        "Several requests at once",
        "Sustained, tokens a second",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="only the CPU kernels have threads")
def test_a_sweep_runs_each_number_of_threads_and_then_restores_the_usual_one(babbler, monkeypatch):
    counts, set_threads = [], CpuKernels.set_threads
    monkeypatch.setattr(CpuKernels, "set_threads", lambda self, count: (counts.append(count), set_threads(self, count)))
    table = invoke("bench", *babbler.flags, "--quick", "--only", "threads", "--threads", "3,5", "--markdown")
    assert titles(table) == ["By the number of threads, tokens a second"]
    assert re.findall(r"^\| (\d+) \| \d", table, re.MULTILINE) == ["3", "5"]
    assert counts == [3, thread_count(), 5, thread_count()] * 3
    refused = run("bench", *babbler.flags, "--threads", "2", "--precision", "float32", code=1)
    assert "--threads is for our CPU kernels" in refused.stderr


@pytest.mark.slow
def test_ctrl_c_keeps_what_was_measured(babbler):
    program = """
import os, signal
from minicpm_edge.cli.main import main
from minicpm_edge.benchmark.run import Benchmark
Benchmark._footprint = lambda *arguments: None
Benchmark._extract = lambda *arguments: os.kill(os.getpid(), signal.SIGINT)
main()
"""
    flags = ["bench", *babbler.flags, "--quick", "--max-tokens", "4", "--json"]
    result = json.loads(run(*flags, command=[sys.executable, "-c", program], code=130).stdout)
    assert not result["complete"]
    assert len(result["samples"]) == 33 + 20
    assert result["pass_seconds"] == []


def test_a_version_1_result_opens_and_only_minicpm5_gets_the_model_card(tmp_path):
    assert "Decoding, tokens a second" in run("bench", "--show", DATA / "bench-v1.json").stdout
    (result,) = read_results(DATA / "bench-v1.json")
    assert "theirs" not in speculation_tables(result)[0].markdown()
    result.model["minicpm5"] = True
    assert all(part in speculation_tables(result)[0].markdown() for part in ("model card (theirs)", "6.05"))
    (tmp_path / "bad.json").write_text(json.dumps(result.to_json() | {"machine": {}}))
    assert "bad.json is damaged" in run("bench", "--show", tmp_path / "bad.json", code=1).stderr


def test_intervals_hold_the_true_median_and_need_enough_samples():
    random = np.random.default_rng(0)
    for count in (6, 10, 25):
        found = [estimate(random.lognormal(0, 1, count).tolist()) for _ in range(2000)]
        assert 0.945 < np.mean([item.low <= 1 <= item.high for item in found]) < 0.99
    assert estimate([1, 2, 3, 4, 5]).low is None
    assert percentile(range(999), 99) is None
    assert percentile(range(1000), 99) is not None


def test_every_arm_runs_in_every_place():
    orders = [[name for name, _ in in_rotating_order(dict.fromkeys("abc"), trial)] for trial in range(6)]
    assert len({tuple(order) for order in orders}) == 6


def test_a_real_difference_is_no_near_tie(engine):
    task = Task([20, 21], 5)
    tokens = engine.generate(task.prompt, max_tokens=5).tokens
    found = inside(engine, lambda runtime: first_difference(runtime.models.target, task, tokens, [*tokens[:3], 7]))
    assert found["at"] == 3
    assert not found["near_tie"]
    assert near_tie_width(20) == 0.5


def test_prompt_files(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("One\n\n {two} \n", encoding="utf-16", newline="\r\n")
    assert [prompt.messages[0]["content"] for prompt in read_prompts(path)] == ["One", "{two}"]
    records = [{"prompt": "a"}, {"turns": ["b", "c"]}, {"messages": [{"role": "user", "content": "d"}]}]
    path.write_text("\n".join(map(json.dumps, records)))
    assert [(p.messages[0]["content"], p.later_turns) for p in read_prompts(path)] == [
        ("a", ()),
        ("b", ("c",)),
        ("d", ()),
    ]
    for text, complaint in (
        ("", "no prompts"),
        ('{"prompt": "a"}\n\n{"q": 1}', "Line 3"),
        ('{"prompt":', "not valid JSON"),
    ):
        path.write_text(text)
        with pytest.raises(InputError, match=complaint):
            read_prompts(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gsm8k.jsonl", '{"question": "Why?", "answer": "So."}'),
        ("arena.jsonl", '{"turns": [{"content": "Why?"}]}'),
        ("chat.jsonl", '{"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]}'),
        (
            "sharegpt.json",
            '[\n{"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]}]',
        ),
        ("alpaca.json", '[{"instruction": "Why?", "input": "", "output": "So."}]'),
        ("sheet.csv", "id;Question\n1;Why?\n;\n"),
    ],
)
def test_public_data_sets_give_the_question_and_not_its_answer(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert [prompt.messages for prompt in read_prompts(tmp_path / name)] == [[{"role": "user", "content": "Why?"}]]
