import base64
import json
import os
import shlex

import pytest

from tests.pairs import scripted_pair, words
from tests.terminal import BACKSPACE, COMMAND, CTRL_C, CTRL_D, CTRL_R, ENTER, TAB, UP, Terminal, run


@pytest.fixture(scope="module")
def greeter(tmp_path_factory):
    return scripted_pair(tmp_path_factory.mktemp("greeter"), ["Hello ", "**there**", "."])


@pytest.fixture
def chat():
    opened = []

    def start(pair, *flags, **size):
        opened.append(Terminal([*COMMAND, *pair.flags, *flags], **size))
        return opened[-1]

    yield start
    for terminal in opened:
        terminal.child.close(force=True)


@pytest.fixture
def saved(tmp_path):
    """The contents of the newest chat in the history."""

    def read():
        newest = max((tmp_path / "data" / "chats").glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
        return [message["content"] for message in json.loads(newest.read_text())["messages"]]

    return read


def test_a_turn_is_drawn_summed_up_and_saved_privately(chat, greeter, tmp_path):
    terminal = chat(greeter)
    answer, figures = terminal.enter("Hi").strip().split("\n")
    assert answer == "Hello there."
    assert terminal.cell_of("there").bold
    assert all(part in figures for part in ("tok/s", "first token", "tok/round", "/32,768"))
    terminal.child.send(CTRL_D)
    assert terminal.exit_code() == 0
    files = [tmp_path / "data", *(tmp_path / "data").rglob("*")]
    assert sorted(path.suffix for path in files) == ["", "", ".json", ".typed"]
    assert not any(path.stat().st_mode & 0o077 for path in files)


def test_typing(chat, greeter, saved):
    terminal = chat(greeter)
    for keys, message in (
        ("\x1b[200~one\n/clear\nthree\x1b[201~", "one\n/clear\nthree"),
        ("\x1b[200~/clear\ntwo\x1b[201~", "/clear\ntwo"),
        (f"你好世界{BACKSPACE * 2}です👨‍👩‍👧{BACKSPACE}!", "你好です!"),
        (f"first\\{ENTER}second\x1b{ENTER}third", "first\nsecond\nthird"),
        (f"mistake{CTRL_C}/etc/hosts is a path", "/etc/hosts is a path"),
    ):
        terminal.enter(keys)
        assert saved()[-2] == message
    assert terminal.enter("/exi" + CTRL_C) == ""
    terminal.child.send("/exit" + ENTER)
    assert terminal.exit_code() == 0
    later = chat(greeter)
    later.at_prompt()
    later.child.send(UP)
    later.until(">>> /exit")
    later.child.send(CTRL_C + CTRL_R + "好")
    later.until("你好です!")


def test_completion(chat, greeter, tmp_path):
    (tmp_path / "notes.txt").write_text("x")
    terminal = chat(greeter, columns=200)
    for typed, completed in (
        ("/sy", "/system"),
        ("/set temp", "/set temperature"),
        (f"/file {tmp_path}/no", "/notes.txt"),
    ):
        terminal.at_prompt()
        terminal.child.send(typed + TAB)
        terminal.until(completed)
        terminal.child.send(CTRL_C)


def test_commands(chat, greeter, saved, tmp_path, monkeypatch):
    (tmp_path / "my notes.txt").write_text("备忘\r\n", encoding="utf-16")
    for tool in ("pbcopy", "xclip"):
        (tmp_path / tool).write_text(f"#!/bin/sh\ncat > {tmp_path}/clipboard\n")
        (tmp_path / tool).chmod(0o755)
    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    terminal = chat(greeter, columns=160)
    say = terminal.enter
    assert all(name in say("/help") for name in ("/draft", "/undo"))
    assert "Did you mean /retry?" in say("/retyr")
    assert "nothing to retry" in say("/retry")
    assert "Be brief." in say("/system Be brief.")
    assert "must be a whole number" in say("/set max_tokens 0")
    assert "Did you mean top_p?" in say("/set topp 1")
    say("/set max_tokens 1")
    assert "max_tokens         1" in say("/set")
    assert "out of tokens" in say("One")
    say("/set max_tokens default")
    say("/retry")
    assert saved() == ["Be brief.", "One", "Hello **there**."]
    say("/copy")
    assert (tmp_path / "clipboard").read_text() == "Hello **there**."
    assert "drafted_tokens      0" not in say("/stats")
    assert "Speculation is off" in say("/draft")
    assert "No such file" in say("/file absent.txt")
    say(r"/file my\ notes.txt")
    say("Two")
    assert saved()[3] == "my notes.txt:\n```\n备忘\n```\n\nTwo"
    assert "drafted_tokens      0" in say("/stats")
    terminal.child.send("/undo" + ENTER)
    terminal.until(lambda: terminal.text.endswith("/file none removes them.\n\n>>> Two"))
    terminal.child.send(CTRL_C)
    assert "Nothing is attached" in say("/file none")
    assert "left alone" in say("/save my notes.txt")
    say("/save kept.json")
    say("/clear")
    say("Three")
    assert saved() == ["Be brief.", "Three", "Hello **there**."]
    say("/load kept.json")
    assert saved() == ["Be brief.", "One", "Hello **there**."]
    assert "Thinking is on" in say("/think")
    assert "Hello **there**." in say("Four")  # Its reasoning is shown as written.


def test_copy_falls_back_on_the_terminal(chat, greeter, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    terminal = chat(greeter)
    terminal.enter("Hi")
    terminal.enter("/copy")
    assert b"\x1b]52;c;" + base64.b64encode(b"Hello **there**.") in terminal.raw


def test_ctrl_c_stops_a_reply_and_a_kill_loses_no_finished_turn(chat, babbler, saved):
    terminal = chat(babbler, "--temperature", "1")

    def start_a_reply(question):
        terminal.at_prompt()
        before = len(terminal.text)
        terminal.child.send(question + ENTER)
        terminal.until(lambda: len(terminal.text) > before + 60)

    start_a_reply("First")
    terminal.child.send(CTRL_C)
    terminal.until("stopped ·")
    assert "^C" not in terminal.text
    finished = saved()
    assert finished[0] == "First"
    assert len(finished[1]) > 30
    start_a_reply("Second")
    terminal.child.kill(9)
    chat(babbler, "--continue", "--max-tokens", "3").enter("Third")
    assert saved()[:3] == [*finished, "Third"]


@pytest.mark.long
def test_old_chats_are_listed_resumed_and_deleted(greeter, saved, tmp_path):
    run(*greeter.flags, "--no-history", stdin=b"Secret\n")
    assert not (tmp_path / "data").exists()
    assert "no chat to continue" in run("--continue", code=1).stderr
    for question in (b"Older", b"Newer"):
        run(*greeter.flags, stdin=question)
    newer, older = run("--list").stdout.splitlines()
    assert (newer.split()[-1], older.split()[-1]) == ("Newer", "Older")
    run(*greeter.flags, "--resume", older[:6], stdin=b"More\n")
    assert saved()[::2] == ["Older", "More"]
    run("--delete", older[:8])
    assert run("--list").stdout.splitlines() == [newer]
    assert "No chat has the id" in run("--delete", "../x", code=1).stderr


def test_two_terminals_on_one_chat_lose_nothing(chat, greeter):
    run(*greeter.flags, stdin=b"Start")
    terminal = chat(greeter, "--continue")
    terminal.at_prompt()
    run(*greeter.flags, "--continue", stdin=b"There\nAnd again")
    terminal.enter("Here")
    assert [line.split()[3] for line in run("--list").stdout.splitlines()] == ["2", "3"]


def test_piped_into_tee_it_takes_several_turns_and_logs_plain_text(greeter, tmp_path):
    terminal = Terminal(["sh", "-c", f"{shlex.join([*COMMAND, *greeter.flags])} | tee {tmp_path}/log"])
    terminal.until("Type a message")
    for turns, question in enumerate(("One", "Two"), start=1):
        terminal.until(">>>")
        terminal.child.send(question + ENTER)
        terminal.until(lambda turns=turns: terminal.text.count("tok/s") == turns)
    terminal.child.send("/exit" + ENTER)
    assert terminal.exit_code() == 0
    assert (tmp_path / "log").read_text() == ">>> One\nHello **there**.\n\n>>> Two\nHello **there**.\n\n>>> /exit\n"


def test_markup_and_escapes_in_a_reply_are_shown_as_written(chat, scripted):
    lines = [
        "List<String> and [bold]x[/bold] :smile:",
        "<div>",
        "</div>",
        r"\(a*b*c\) and $x_1 * y_2$",
        "\x1b]0;title\x07\x1b[2J",
    ]
    terminal = chat(scripted([line + "\n" for line in lines]))
    assert terminal.enter("Go").split("\n")[:5] == [*lines[:4], "␛]0;title␇␛[2J"]


def test_a_long_reply_in_a_short_terminal_repeats_no_line(chat, scripted):
    script = [piece for word in words(60) for piece in (word, "and ", "more", "\n")]
    terminal = chat(scripted(script), "--schedule", "off", rows=20)
    terminal.enter("Go")
    assert [line for line in terminal.lines if "w" in line[:1]] == [f"{word}and more" for word in words(60)]


def test_a_bad_model_fails_before_the_prompt():
    terminal = Terminal([*COMMAND, "--model", "./absent"])
    assert terminal.exit_code() == 1
    assert terminal.text == "Error: The folder ./absent does not exist. Check the path."


def test_the_prompt_takes_typing_while_the_weights_load(greeter, tmp_path):
    program = f"""
import os, time
from minicpm_edge.cli.main import main
from minicpm_edge.runtime.scheduler import Scheduler
load_more, calls = Scheduler.load_more, []
def slowly(runtime):
    while calls and not os.path.exists({str(tmp_path / "go")!r}):
        time.sleep(0.02)
    calls.append(1)
    return load_more(runtime)
Scheduler.load_more = slowly
main()
"""
    terminal = Terminal([COMMAND[0], "-c", program, *greeter.flags])
    assert "/undo" in terminal.enter("/help")
    terminal.child.send("Early" + ENTER)
    terminal.until(">>> Early")
    (tmp_path / "go").touch()
    terminal.until("Hello there.")
    terminal.child.close(force=True)
