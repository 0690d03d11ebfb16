"""We replace only what we wrote, and only the version that we read."""

import json
import shutil

import pytest

from minicpm_edge import Chat, ContextError, InputError
from minicpm_edge.cli.chat.export import MARKDOWN_FILE, as_markdown
from tests.pairs import DATA
from tests.terminal import invoke

HELLO = [{"role": "user", "content": "Hello"}]


def questions(path):
    return [message["content"] for message in json.loads(path.read_text())["messages"] if message["role"] == "user"]


@pytest.mark.parametrize("before", [[], ["Start"]])
def test_of_two_runs_that_overlap_the_later_is_kept_as_a_run(yes, tmp_path, monkeypatch, before):
    path, save = tmp_path / "plan.json", Chat.save
    for question in before:
        invoke("run", *yes.flags, "--chat", path, question)

    def overtaken(chat, *arguments, **options):
        monkeypatch.setattr(Chat, "save", save)
        invoke("run", *yes.flags, "--chat", path, "Quick")
        save(chat, *arguments, **options)

    monkeypatch.setattr(Chat, "save", overtaken)
    with pytest.raises(InputError, match="kept as the run"):
        invoke("run", *yes.flags, "--chat", path, "Slow")
    (copy,) = (tmp_path / "data" / "runs").iterdir()
    assert (questions(path), questions(copy)) == ([*before, "Quick"], [*before, "Slow"])


@pytest.mark.parametrize(
    "others",
    [
        {"title": "Plan", "tools": [{"name": "f"}], "model": "theirs", "version": 7, "metadata": {"a": 1}},
        {"system": "Be brief.", "max_tokens": 5},
        {"format": "minicpm-edge-chat", "version": 1, "title": "Plan"},
    ],
)
def test_keys_that_are_not_ours_stay(yes, tmp_path, others):
    path = tmp_path / "theirs.json"
    path.write_text(json.dumps(others | {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}]}))
    invoke("run", *yes.flags, "--chat", path, "One")
    invoke("run", "--chat", path, "Two")
    saved = json.loads(path.read_text())
    assert ({key: saved[key] for key in others}, len(saved["messages"])) == (others, 6)


@pytest.mark.parametrize("text", ["My notes", json.dumps(HELLO), '{"format": "minicpm-edge-chat", "version": 2}'])
def test_no_output_replaces_another_kind_of_file(engine, tmp_path, text):
    path = tmp_path / "mine.svg"
    path.write_text(text)
    for write in (
        lambda: engine.chat(messages=HELLO).save(path),
        lambda: MARKDOWN_FILE.write(path, as_markdown(HELLO)),
        lambda: invoke("bench", "--out", path),
        lambda: invoke("bench", "--plot", path),
    ):
        with pytest.raises(InputError, match="left alone"):
            write()
    assert path.read_text() == text


def test_our_own_outputs_are_replaced_unless_edited(engine, tmp_path):
    for _ in range(2):
        engine.chat(messages=HELLO).save(tmp_path / "chat.json")
        MARKDOWN_FILE.write(tmp_path / "chat.md", as_markdown(HELLO))
        invoke("bench", "--show", DATA / "bench-v1.json", "--out", tmp_path / "r.json", "--plot", tmp_path / "r.pdf")
    with (tmp_path / "chat.md").open("a") as file:
        file.write("A note of mine")
    with pytest.raises(InputError, match="left alone"):
        MARKDOWN_FILE.write(tmp_path / "chat.md", as_markdown(HELLO))


def test_the_tables_are_printed_when_the_result_cannot_be_saved(tmp_path, monkeypatch):
    def full(handle):
        raise OSError(28, "No space left on device")

    shown = []
    monkeypatch.setattr("os.fsync", full)
    monkeypatch.setattr("minicpm_edge.cli.render.reports.show_report", lambda report, *_: shown.extend(report.tables))
    with pytest.raises(InputError, match="No space"):
        invoke("bench", "--show", DATA / "bench-v1.json", "--out", tmp_path / "r.json")
    assert shown


@pytest.mark.parametrize("touched", ["notes.txt", "config.json", "adapters.safetensors", "conversion.json"])
def test_force_replaces_only_a_folder_as_we_converted_it(babbler, tmp_path, touched):
    out = tmp_path / "models"
    convert = ["convert", babbler.draft, out, "--force"]
    invoke(*convert)
    (out / ".DS_Store").touch()
    invoke(*convert)
    (out / touched).write_text("{}")
    before = shutil.copytree(out, tmp_path / "before")
    with pytest.raises(InputError, match="never replaced"):
        invoke(*convert)
    assert {f.name: f.read_bytes() for f in out.iterdir()} == {f.name: f.read_bytes() for f in before.iterdir()}


def test_a_streamed_retry_that_fails_keeps_the_turn(engine):
    chat = engine.chat()
    chat.send("Hello", max_tokens=3)
    before = list(chat.messages)
    for options, error in (({"top_p": 7}, InputError), ({"prefix": "x" * 40_000}, ContextError)):
        with pytest.raises(error):
            chat.stream(chat.undo()[:1], **options).wait()
        assert chat.messages == before
    reply = chat.stream(chat.undo()[:1], max_tokens=5).wait()
    assert [message["content"] for message in chat.messages] == ["Hello", reply.text]
