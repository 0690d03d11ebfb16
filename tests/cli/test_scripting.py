"""The command in scripts: many lines, follow-ups, and any kind of input and output."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time

import pytest

from tests.terminal import COMMAND, Terminal, run

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def test_each_answers_in_order_and_a_bad_line_is_an_error_in_its_place(babbler, engine, tmp_path):
    (tmp_path / "a.txt").write_text("Rules")
    lines = ['{"id": "a", "prompt": "One", "max_tokens": 40}', "", '{"broken', "二", "x" * 40_000, '{"text": "Three"}']
    flags = [
        "--each",
        "--json",
        "--system",
        "Terse.",
        "--file",
        tmp_path / "a.txt",
        "--max-tokens",
        3,
        "--precision",
        "float32",
    ]
    done = run("run", *babbler.flags, *flags, "Label", stdin="\r\n".join(lines).encode("utf-16"), code=1)
    results = list(map(json.loads, done.stdout.splitlines()))
    assert [(r["line"], r.get("id"), "error" in r) for r in results] == [
        (1, "a", False),
        (3, None, True),
        (4, None, False),
        (5, None, True),
        (6, None, False),
    ]
    for result, text, most in zip(results[::2], ("One", "二", lines[-1]), (40, 3, 3), strict=True):
        assert (
            result["text"]
            == engine.chat(system="Terse.").send(f"a.txt:\n```\nRules\n```\n\nLabel\n\n{text}", max_tokens=most).text
        )
    assert "Line 4: The answer was cut off" in done.stderr


@pytest.mark.parametrize("command", [["run", "--each", "--choices", "Yes.,No"], ["chat"]])
def test_a_program_can_talk_line_by_line(yes, command):
    with subprocess.Popen([*COMMAND, *command, *yes.flags], **PIPES) as process:
        for _ in range(2):
            print("Well?", file=process.stdin, flush=True)
            assert "Yes.\n" in iter(process.stdout.readline, "")
        process.stdin.close()
        assert process.wait() == 0


@pytest.mark.long
def test_follow_ups_keep_the_model_and_leave_the_last_chat_alone(yes, tmp_path):
    def said(kind):
        (path,) = (tmp_path / "data" / kind).iterdir()
        return [message["content"] for message in json.loads(path.read_text())["messages"][::2]], path.stem

    run("chat", *yes.flags, "--top-k", 7, stdin=b"In a chat\n/set stop \"\\n\" 'a b'\n")
    run("run", *yes.flags, "--schema", '{"const": 1}', "First")
    assert run("run", "--continue", "Second").stdout == "Yes.\n"
    run("run", "--resume", said("chats")[1], "From a script")
    shown = run("chat", "--continue", "--seed", 3, stdin=f"/set\n/save {tmp_path}/n.md\n".encode()).stderr
    assert all(
        f"{name:19}{value}\n" in shown
        for name, value in (("top_k", 7), ("seed", 3), ("top_p", 1.0), ("stop", r'"\n" "a b"'))
    )
    assert (said("runs")[0], said("chats")[0]) == (["First", "Second"], ["In a chat", "From a script"])
    assert "## You\n\nFrom a script\n\n## Assistant\n\nYes.\n" in (tmp_path / "n.md").read_text()
    assert run("--list", "SCRIPT", "yes").stdout
    assert not run("--list", "script", "absent").stdout


def test_a_chat_in_a_file_is_warm_on_disk_until_the_cache_is_cleared(yes, tmp_path):
    def cached(*flags):
        return json.loads(run("run", "--json", *flags).stdout)["stats"]["cached_tokens"]

    assert cached(*yes.flags, "--no-history", "x" * 300) == 0
    assert not (tmp_path / "data").exists()
    cached(*yes.flags, "--chat", tmp_path / "c.json", "x" * 300)
    assert cached("--chat", tmp_path / "c.json", "More") > 300
    assert "holds 0 bytes" in run("cache", "--clear").stdout
    assert len(json.loads((tmp_path / "c.json").read_text())["messages"]) == 4


def test_edit_undo_and_several_files(yes, tmp_path, monkeypatch):
    for name in ("a.txt", "b.txt", "c d.md"):
        (tmp_path / name).write_text(name)
    monkeypatch.setenv(
        "VISUAL", shlex.join([sys.executable, "-c", "import sys; open(sys.argv[1], 'a').write('edited')"])
    )
    monkeypatch.chdir(tmp_path)
    done = run(
        "chat", *yes.flags, stdin=b"/file *.txt 'c d.md'\n/file\nOne\n/edit\nTwo\nThree\n/undo 2\n/save kept.json\n"
    )
    question, _ = json.loads((tmp_path / "kept.json").read_text())["messages"]
    assert "Attached: a.txt, b.txt, c d.md." in done.stderr
    assert (question["content"].count("```"), question["content"][-12:]) == (6, "\n\nOne\nedited")


def test_a_silent_non_blocking_pipe_is_announced_and_read_to_its_end(yes):
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    with subprocess.Popen([*COMMAND, "run", "--json", "--raw", *yes.flags], **PIPES | {"stdin": reading}) as process:
        assert "Waiting for standard input" in process.stderr.readline()
        for part in (b"first", b" second"):
            os.write(writing, part)
            time.sleep(0.1)
        os.close(writing)
        assert json.load(process.stdout)["stats"]["prompt_tokens"] == len("first second")


@pytest.mark.parametrize(
    ("redirected", "code", "said"),
    [("run Go > /dev/full", 1, "No space"), ("run Go >&-", 1, "closed"), ("chat <&-", 0, ""), ("run Go 2>&-", 0, "")],
)
def test_streams_that_are_full_or_closed(yes, monkeypatch, redirected, code, said):
    if "/dev/full" in redirected and not os.path.exists("/dev/full"):
        pytest.skip("this system has no /dev/full")
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    done = run("-c", f"{shlex.join(COMMAND)} {redirected} {shlex.join(yes.flags)}", command=["sh"], code=code)
    assert said in done.stderr
    assert done.stderr.count("\n") == code


def test_a_background_job_on_a_terminal_answers(yes):
    terminal = Terminal(["sh", "-c", f"set -m; {shlex.join([*COMMAND, 'run', *yes.flags, 'Go'])} & wait $!"])
    assert terminal.exit_code() == 0
    assert "Yes." in terminal.text


def test_the_chat_answers_and_warns_on_a_full_disk(yes):
    limit = (
        "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (8, 8)); runpy.run_module('minicpm_edge')"
    )
    run("run", *yes.flags, "Go")  # MLX writes the kernels that it compiles, once.
    terminal = Terminal([sys.executable, "-B", "-c", limit, *yes.flags, "--schedule", "off"], columns=200)
    printed = terminal.enter("A line of some length")
    terminal.child.close(force=True)
    assert all(part in printed for part in ("Yes.", "not saved"))


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
@pytest.mark.long
def test_completion(shell, monkeypatch):
    script = run("completion", shell).stdout
    if shutil.which(shell):
        run("-n", stdin=script.encode(), command=[shell])
    monkeypatch.setenv("_MINICPM_EDGE_COMPLETE", f"{shell}_complete")
    for words, offered in (("se", "serve"), ("run --sche", "--schema"), ("--model de", "demo")):
        monkeypatch.setenv("COMP_WORDS", f"minicpm-edge {words}")
        monkeypatch.setenv("COMP_CWORD", words.split()[-1] if shell == "fish" else str(len(words.split())))
        assert offered in run().stdout
