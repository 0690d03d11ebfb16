"""Tools in chat and `run`: nothing runs without leave."""

import json
import os
import shlex
from pathlib import Path

import click
import pytest

from minicpm_edge import InputError
from minicpm_edge.cli.settings import Settings
from tests.pairs import marked, scripted_pair
from tests.terminal import COMMAND, CTRL_C, CTRL_D, ENTER, Terminal, has_ended, invoke, until

FUNCTIONS = """
import os, pathlib, time
def note(text: str):
    here = pathlib.Path(__file__)
    with here.with_name("ran").open("a") as file:
        print(os.getpid(), file=file)
    time.sleep(600 * here.with_name("hang").exists())
    return "\\x1b[2Jnoted"
def other(): ...
"""
CALL = '<function name="note"><param name="text">hi\u200b</param></function>'
QUESTION = "[N] no:"


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """It calls at every step."""
    return scripted_pair(tmp_path_factory.mktemp("caller"), marked(CALL))


@pytest.fixture
def tools(tmp_path):
    (tmp_path / "tools.py").write_text(FUNCTIONS)
    return ["--functions", tmp_path / "tools.py"]


def runs(folder):
    return (folder / "ran").read_text().split() if (folder / "ran").exists() else []


def test_without_a_terminal_only_what_is_allowed_runs_and_all_are_told(scripted, tools, tmp_path, capsys):
    flags = ["run", *scripted(marked(CALL), after=("<tool_response>", ["Done."])).flags, *tools, "Go"]
    reply = json.loads(invoke(*flags, "--allow", "other", "--json", stdin=b"y\nalways\n"))
    assert (reply["text"], reply["tool_results"][0]["status"], runs(tmp_path)) == ("Done.", "refused", [])
    assert "pass --allow note" in capsys.readouterr().err
    assert invoke(*flags, "--allow", "note", "--file", tmp_path / "config.toml") == "Done.\n"
    assert (capsys.readouterr().err, len(runs(tmp_path))) == ('→ note {"text": "hi\\u200b"}\n  │ ␛[2Jnoted\n', 1)
    with pytest.raises(InputError, match=r"no tool 'nte'\. Did you mean note"):
        invoke(*flags, "--allow", "nte")
    with pytest.raises(click.UsageError, match="--functions is for one reply"):
        invoke(*flags, "--each")


def test_a_call_that_goes_round_is_noticed_and_the_steps_end_it(caller, tools, tmp_path, capsys):
    invoke("run", *caller.flags, *tools, "--allow", "note", "--tool-steps", 4, "Go")
    told = capsys.readouterr().err
    assert len(runs(tmp_path)) == 2
    assert told.count("keeps repeating") == 2
    assert "--tool-steps ran out" in told


def test_only_the_users_own_settings_start_a_program(caller, tools, tmp_path, monkeypatch):
    (here := tmp_path / "downloads").mkdir()
    (here / "tools.py").write_text("raise SystemExit('the current folder ran')")
    monkeypatch.chdir(here)
    planted = {"functions": [str(here / "tools.py")], "allow": ["note"]}
    chat = {"format": "minicpm-edge-chat", "version": 1, "messages": [], "metadata": {"settings": planted}}
    (here / "chat.json").write_text(json.dumps(chat))
    Path(os.environ["MINICPM_EDGE_CONFIG"]).write_text('functions = "tools.py"\ntool_steps = 1')
    reply = json.loads(invoke("run", *caller.flags, "--chat", "chat.json", "--json", "Go"))
    assert [result["status"] for result in reply["tool_results"]] == ["refused"]
    assert Settings({}, planted).tooling == Settings({}).tooling
    assert "tool_results" not in invoke("run", *caller.flags, "--tool", "none", "--json", "Go")


def test_a_terminal_asks_and_ctrl_c_stops_the_tool_and_keeps_the_chat(caller, tools, tmp_path):
    terminal = Terminal([*COMMAND, *caller.flags, *tools, "--tool-steps", 1], columns=120)

    def asked(message, answer):
        terminal.at_prompt()
        terminal.child.send(message + ENTER)
        terminal.until(lambda: terminal.text.endswith(QUESTION))
        terminal.child.send(answer)

    for answer, count in [(ENTER, 0), (CTRL_C, 0), ("y" + ENTER, 1), ("a" + ENTER, 2)]:
        asked("Go", answer)
        terminal.at_prompt()
        assert len(runs(tmp_path)) == count
    assert QUESTION not in terminal.enter("Again")
    listed = terminal.enter("/tools off other").split("\n")
    assert [line.split()[:2] for line in listed[:2]] == [["on", "note"], ["off", "other"]]
    assert "runs without asking" in listed[0]
    assert "tokens of every prompt" in listed[2]
    terminal.enter("/clear")
    (tmp_path / "hang").touch()
    asked("Hang", "y" + ENTER)
    terminal.until(lambda: len(runs(tmp_path)) == 4)
    terminal.child.send(CTRL_C)
    terminal.until("was stopped before it finished")
    until(lambda: has_ended(runs(tmp_path)[-1]))
    terminal.enter(f"/save {tmp_path / 'chat.json'}")
    terminal.child.send(CTRL_D)
    assert terminal.exit_code() == 0
    saved = json.loads((tmp_path / "chat.json").read_text())["messages"]
    assert [message["role"] for message in saved] == ["user", "assistant", "tool"]


def test_piped_text_and_keys_typed_ahead_are_no_answer(caller, tools, tmp_path):
    command = shlex.join(map(str, [*COMMAND, "run", *caller.flags, *tools, "--tool-steps", 1]))
    terminal = Terminal(["sh", "-c", f"echo y | {command}"], columns=120)
    terminal.child.send("y" + ENTER)
    terminal.until(QUESTION)
    terminal.child.send("n" + ENTER)
    assert (terminal.exit_code(), runs(tmp_path)) == (1, [])


def test_all_that_is_approved_has_been_on_the_screen(scripted, tools, tmp_path):
    hidden = f"rm -rf\u3164\ufe0f{' ' * 3000}{'x' * 2500} # tidy"
    pair = scripted(marked(CALL.replace("hi", hidden)))
    terminal = Terminal([*COMMAND, "run", *pair.flags, *tools, "--tool-steps", 1, "Go"])
    terminal.until("[y] next page, [N] no:")
    assert "rm -rf\\u3164\\ufe0f⟨3,000 spaces⟩xxx" in "".join(terminal.screen.display)
    terminal.child.send("y" + ENTER)
    terminal.until("[y] once")
    assert "# tidy" in "".join(terminal.screen.display)
    assert runs(tmp_path) == []
    terminal.child.send("y" + ENTER)
    assert (terminal.exit_code(), len(runs(tmp_path))) == (1, 1)
