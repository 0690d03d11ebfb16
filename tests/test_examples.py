"""The examples in the docs, and the ways that the package is installed and bundled."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import huggingface_hub.constants
import pytest

from docs import flags
from tests.documents.samples import docx, paragraph, pdf, xlsx
from tests.pairs import ROOT
from tests.terminal import run

EXAMPLES = ROOT / "docs" / "examples"
PYTHON = [sys.executable]

DRIVE_THE_WINDOW = """
import runpy, sys
from PySide6.QtCore import Qt
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication

app = QApplication()
window = runpy.run_path(sys.argv[1])["Window"](sys.argv[2])
window.show()

def until(holds):
    while not holds():
        app.processEvents()
        __import__("time").sleep(0.005)

def ask():
    until(window.question.isEnabled)
    before = len(window.transcript.toPlainText())
    QTest.keyClicks(window.question, "Go")
    QTest.keyClick(window.question, Qt.Key_Return)
    until(lambda: len(window.transcript.toPlainText()) > before + 30)

ask()
QTest.mouseClick(window.stop, Qt.LeftButton)
until(window.question.isEnabled)
assert window.transcript.toPlainText().endswith(window.stream.reply.text)
print(window.stream.reply.finish_reason)
ask()  # And quit in the middle of this one.
"""


def test_asyncio(scripted):
    assert (
        run(EXAMPLES / "with_asyncio.py", scripted(["Light", "."]).target, command=PYTHON).stdout
        == "Light.\nTitle: Light.\n"
    )


def test_tools(scripted):
    call = [
        "<function",
        ' name="days_between">',
        '<param name="first">2024-02-01</param>',
        '<param name="second">2024-03-01</param>',
    ]
    pair = scripted([*call, "</function>"], after=("<tool_response>", ["Twenty-nine."]))
    assert run(EXAMPLES / "tools.py", pair.target, command=PYTHON).stdout.endswith(
        "tool: 29\nassistant: Twenty-nine.\n"
    )


def test_classifying_a_csv(scripted, tmp_path):
    (tmp_path / "tickets.csv").write_text('\ufefftext,id\r\n"It crashes, twice",1\r\nIt hangs,2\r\n')
    done = run(EXAMPLES / "classify_csv.py", tmp_path / "tickets.csv", scripted(["bug"]).target, command=PYTHON)
    assert done.stdout.splitlines() == ["text,label,chance", '"It crashes, twice",bug,1.00', "It hangs,bug,1.00"]


def test_labelling_a_spreadsheet(scripted, tmp_path):
    (tmp_path / "t.xlsx").write_bytes(xlsx(Data=[["Id", "Text"], [1, "崩溃"], [2]]))
    pair = scripted(['{"topic": "bug", "urgent": true}'])
    done = run(EXAMPLES / "label_spreadsheet.py", tmp_path / "t.xlsx", "text", pair.target, command=PYTHON)
    assert done.stdout == "\ufeffId,Text,topic,urgent\r\n1,崩溃,bug,true\r\n2,,,\r\n"


def test_a_question_of_each_contract(scripted, tmp_path):
    (folder := tmp_path / "contracts").mkdir()
    (folder / "a.pdf").write_bytes(pdf("It ends in May."))
    (folder / "b.docx").write_bytes(docx(paragraph("It never ends.")))
    pair = scripted(['{"quote": "It ends in May.", "answer": "May"}'])
    assert run(EXAMPLES / "ask_contracts.py", folder, "When?", pair.target, command=PYTHON).stdout.splitlines() == [
        "a.pdf: 'May', from 'It ends in May.'",
        "b.docx: 'May', from 'no sentence in it'",
    ]


def test_extracting_records(scripted, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"Note {name}")
    pair = scripted(['{"owner": "Sales", "action": "call back", "urgency": "high"}'])
    assert run(EXAMPLES / "extract_records.py", tmp_path, pair.target, command=PYTHON).stdout.splitlines() == [
        f"{name}.txt: Task(owner='Sales', action='call back', urgency='high')" for name in "ab"
    ]


def test_many_questions_of_one_document(scripted, tmp_path):
    (tmp_path / "log.txt").write_text("The lamp was lit at dusk. " * 20)
    done = run(
        EXAMPLES / "ask_document.py",
        tmp_path / "log.txt",
        scripted(["Dusk."]).target,
        command=PYTHON,
        stdin=b"When?\nWhy?\n",
    )
    (first, _), (reused, whole) = (map(int, found) for found in re.findall(r"Dusk. \((\d+) of (\d+)", done.stdout))
    assert first == 0
    assert reused > 0.8 * whole


def test_an_app_that_warms_up_and_unloads(scripted):
    done = run(EXAMPLES / "warm_and_unload.py", scripted(["Shop."]).target, command=PYTHON)
    assert done.stdout == "Shop.\nMemory(weights=0, caches=0)\n" * 2


def test_the_table_of_flags_is_up_to_date():
    assert flags.PAGE.read_text() == flags.page(), "Run python -m docs.flags"


def test_the_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], (
                    page.name,
                    heading,
                )


@pytest.mark.skipif(
    not importlib.util.find_spec("PySide6") and not os.environ.get("CI"), reason="PySide6 is not installed"
)
def test_the_qt_window_streams_stops_and_quits(babbler, monkeypatch):
    monkeypatch.setenv("QT_QPA_PLATFORM", "offscreen")
    assert (
        run("-c", DRIVE_THE_WINDOW, EXAMPLES / "qt_window.py", babbler.target, command=PYTHON).stdout == "cancelled\n"
    )


@pytest.mark.slow
def test_a_frozen_app_needs_neither_mlx_lm_nor_transformers(scripted, tmp_path, monkeypatch):
    left_out = [f"--exclude-module={name}" for name in ("mlx_lm", "transformers")]
    bundling = ["--collect-all=mlx", "--collect-data=minicpm_edge", *left_out, f"--paths={ROOT}"]
    if sys.platform == "linux":
        headers = f"--add-data={sysconfig.get_path('include')}:include/python{sysconfig.get_python_version()}"
        bundling += ["--collect-all=nanobind", headers, "--collect-all=scipy_openblas32"]
    subprocess.run([*PYTHON, "-m", "PyInstaller", *bundling, EXAMPLES / "with_asyncio.py"], cwd=tmp_path, check=True)
    bundle = tmp_path / "dist" / "with_asyncio"
    assert not [*bundle.rglob("mlx_lm"), *bundle.rglob("transformers")]
    assert list(bundle.rglob("demo/model.safetensors"))
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert run(scripted(["Light", "."]).target, command=[bundle / "with_asyncio"]).stdout == "Light.\nTitle: Light.\n"
    assert len(list(tmp_path.glob("cache/**/*.so"))) == (sys.platform == "linux")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_the_demo_answers(demo, tmp_path, monkeypatch, source):
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.chdir(tmp_path)
    run("-m", "venv", "env", command=PYTHON)
    pip, package = [tmp_path / "env" / "bin" / "pip", "--quiet"], f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("wheel", "--no-deps", ROOT, command=pip)
        (package,) = tmp_path.glob("*.whl")
    run("install", package, command=pip)
    monkeypatch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    done = run(
        "run", "--model", "demo", "--max-tokens", 8, "Hello", command=[tmp_path / "env" / "bin" / "minicpm-edge"]
    )
    assert done.stdout.startswith("Hello")
    assert "This is the demo" in done.stderr
    assert ("Compiling the kernels" in done.stderr) == (sys.platform == "linux")
    assert "float32" not in done.stderr


def test_the_csv_recipe_finds_its_column_or_names_those_that_there_are(scripted, tmp_path):
    recipe = [EXAMPLES / "classify_csv.py", tmp_path / "t.csv"]
    (tmp_path / "t.csv").write_text("Tickets\n\nId;Message\n1;=1, or 2\n;\n")
    assert run(*recipe, scripted(["bug"]).target, command=PYTHON).stdout.splitlines()[1:] == ['"\'=1, or 2",bug,1.00']
    (tmp_path / "t.csv").write_text("Id,Body\n1,Hello\n")
    assert "'Id,Body'" in run(*recipe, command=PYTHON, code=1).stderr


@pytest.mark.skipif(not shutil.which("node"), reason="Node is not installed")
def test_the_server_as_a_child_of_node(yes, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    script = ROOT / "docs" / "examples" / "child_server.mjs"
    assert run(*yes.flags, command=["node", script]).stdout == "Yes.\n"
    assert "does not exist" in run("--model", "./absent", command=["node", script], code=1).stderr


def test_what_an_app_may_show_names_no_flag():
    commands_own = ("cli", "server", "doctor", "benchmark", "conversion", "kernels")
    for file in (ROOT / "minicpm_edge").rglob("*.py"):
        if file.relative_to(ROOT).parts[1] not in commands_own and file.name not in ("errors.py", "login.py"):
            assert not re.findall(r"[ (`]--[a-z].*", file.read_text()), file


@pytest.mark.long
def test_the_commands_of_the_first_page_work(demo, tmp_path, monkeypatch):
    page = (ROOT / "docs" / "getting-started.md").read_text()
    blocks = re.findall(r"```sh\n(.*?)```", page[page.index("## Chat") :], re.DOTALL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    try:
        _, document, table, service = (run("-ec", block, command=["sh"]).stdout for block in blocks)
    finally:
        run("service", "stop")
    assert "2027" in document
    assert re.fullmatch(
        r"id,message,answer\s+1,I was charged twice,(billing|bug)\s+2,The app crashes,(billing|bug)\s+", table
    )
    assert service.endswith("The service has stopped.\n")


@pytest.mark.slow
def test_a_frozen_app_has_the_readers_of_documents(tmp_path):
    (tmp_path / "app.py").write_text("import minicpm_edge as m, sys; print(m.read_documents(sys.argv[1])[0].text)")
    (tmp_path / "a.rtf").write_text(r"{\rtf1 Rent}")
    flags = [*(f"--exclude-module={name}" for name in ("mlx", "mlx_lm", "transformers")), f"--paths={ROOT}"]
    subprocess.run([*PYTHON, "-m", "PyInstaller", *flags, "app.py"], cwd=tmp_path, check=True)
    assert run(tmp_path / "a.rtf", command=[tmp_path / "dist/app/app"]).stdout == "Rent\n"
