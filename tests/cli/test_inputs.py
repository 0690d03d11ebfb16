"""What users hand to `run` and `chat` reaches the model as it was meant, or is refused."""

import json

import click
import pytest

from minicpm_edge import InputError
from tests.terminal import invoke


def saved(tmp_path, kind="runs"):
    (path,) = (tmp_path / "data" / kind).glob("*.json")
    return [message["content"] for message in json.loads(path.read_text())["messages"]]


@pytest.fixture
def sources(tmp_path, monkeypatch):
    for package in "ab":
        (tmp_path / "src" / package).mkdir(parents=True)
        (tmp_path / "src" / package / "__init__.py").write_text(package)
    monkeypatch.chdir(tmp_path)
    return "src/a/__init__.py:\n```\na\n```\n\nsrc/b/__init__.py:\n```\nb\n```\n\nexplain"


def test_globs_attach_each_file_under_its_path(yes, tmp_path, sources):
    with pytest.raises(click.UsageError, match=r"src/b/__init__.py follows"):
        invoke("run", "--file", "src/a/__init__.py", "src/b/__init__.py", "explain")
    invoke("run", *yes.flags, "--file", "src/*/*.py", "explain")
    invoke("chat", *yes.flags, stdin=b"/file src/**/*.py\nexplain\n")
    assert saved(tmp_path)[0] == saved(tmp_path, "chats")[0] == sources


def test_a_system_prompt_in_a_file_and_a_named_encoding(yes, tmp_path):
    with pytest.raises(click.UsageError, match=r"Cannot read .*sys.md"):
        invoke("run", "--system", tmp_path / "sys.md", "Go")
    (tmp_path / "sys.md").write_text("Be brief.\n")
    invoke("run", *yes.flags, "--system", tmp_path / "sys.md", "--encoding", "cp1252", stdin=b"\xa35")
    assert saved(tmp_path) == ["Be brief.", "£5", "Yes."]


def test_a_lines_nulls_leave_the_flags_in_force_and_braces_are_text(babbler):
    lines = [
        '{"prompt": "One", "max_tokens": null, "choices": null, "system": null}',
        '{"prompt": "Two", "regex": "c"}',
        "{name} liked your post",
        "[INFO] started",
    ]
    flags = ["--each", "--choices", "ab,ab", "--max-tokens", 9]
    assert invoke("run", *babbler.flags, *flags, stdin="\n".join(lines).encode()).split() == ["ab", "c", "ab", "ab"]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("document", [[{"prompt": "One"}, {"prompt": "Two"}], ["One", "Two"]])
def test_a_json_array_is_not_answered_as_lines(yes, document, indent):
    with pytest.raises(InputError, match="one record on each line"):
        invoke("run", *yes.flags, "--each", "Label", stdin=b"\n" + json.dumps(document, indent=indent).encode())


def test_a_servers_field_in_a_line_is_not_dropped(yes):
    lines = b'{"prompt": "a", "max_completion_tokens": 1}\n{"prompt": "a", "user_id": 1, "context": "b"}'
    refused, answered = invoke("run", *yes.flags, "--each", stdin=lines).splitlines()
    assert "Did you mean max_tokens?" in refused
    assert answered == "Yes."
