import re

import click
import pytest

from minicpm_edge.cli.main import commands
from tests.terminal import invoke


def flags_in(text):
    return re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE)


def test_the_first_screen_of_runs_help_has_examples_and_then_the_dozen_common_flags(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    screen = "\n".join(invoke("run", "--help").splitlines()[:24])
    assert screen.index("Examples:") < screen.index("--model")
    assert len(flags_in(screen)) == 12
    assert flags_in(screen)[0] == "--model"


@pytest.mark.parametrize("name", ["run", "chat", "serve", "bench"])
def test_help_all_has_every_flag_once(name):
    declared = [flag for flag in commands.commands[name].params if isinstance(flag, click.Option) and not flag.hidden]
    short, whole = invoke(name, "--help"), invoke(name, "--help-all")
    assert sorted(flags_in(whole)) == sorted(flag.opts[0] for flag in declared)
    assert f"--help-all shows {len(declared) - len(flags_in(short))} more options" in short


def test_the_main_help_lists_every_command():
    text = invoke("--help")
    assert [name for name in commands.commands if f"\n  {name} " not in text] == []
