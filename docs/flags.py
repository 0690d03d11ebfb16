"""Writes docs/flags.md from the commands themselves: python -m docs.flags."""

from pathlib import Path

import click

from minicpm_edge.cli.main import commands
from minicpm_edge.options import ENCODING, HISTORY, LOADING, REQUEST, SERVING, SYSTEM, TOOLING

PAGE = Path(__file__).with_suffix(".md")
SHARED = {
    "Requests": SYSTEM | REQUEST,
    "Loading": LOADING,
    "Files": HISTORY | ENCODING,
    "Tools": TOOLING,
    "Serving": SERVING,
}
OPENING = """# Flags

<!-- Written by `python -m docs.flags`. To change a line, change the option's declaration. -->

A flag in the first five tables is also a key of [`config.toml`](command-line.md#defaults), with underscores:
`--max-tokens` is `max_tokens`. Those in the first two are keywords of [the API](api.md) too. The library keeps no
prompt cache unless it is asked to. `service start` and `service install` take the flags that `serve` shares.
"""


def flags_of(command):
    return [flag for flag in command.params if isinstance(flag, click.Option) and not flag.hidden]


def cells(command, flag):
    spelling, meaning = flag.get_help_record(click.Context(command))
    return [f"`{spelling}`", " ".join(meaning.split())]


def is_shared(command, flag):
    """A command may have a flag of its own by the same name."""
    return any((own.name, own.help) == (flag.name, flag.help) for own in flags_of(command))


def table(title, header, rows):
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in [header, *rows]]
    return "\n".join([f"## {title}\n", lines[0], "|---" * len(header) + "|", *lines[1:], ""])


def page():
    every = dict(commands.commands) | {"models rm": commands.commands["models"].commands["rm"]}
    every |= {f"service {name}": commands.commands["service"].commands[name] for name in ("status", "logs")}
    sections, shared = [OPENING], set()
    for title, declared in SHARED.items():
        having = every["serve" if declared is SERVING else "run"]
        rows = [
            [*cells(having, flag), ", ".join(name for name, command in every.items() if is_shared(command, flag))]
            for flag in flags_of(having)
            if flag.name in declared
        ]
        sections.append(table(title, ["flag", "meaning", "commands"], rows))
        shared |= {tuple(row[:2]) for row in rows}
    for name, command in every.items():
        if rows := [cells(command, f) for f in flags_of(command) if tuple(cells(command, f)) not in shared]:
            sections.append(table(name, ["flag", "meaning"], rows))
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
