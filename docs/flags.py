"""Writes docs/flags.md from the commands themselves: python -m docs.flags."""

from pathlib import Path

import click

from minicpm_edge.cli.help import in_sections
from minicpm_edge.cli.main import commands

PAGE = Path(__file__).with_suffix(".md")
OPENING = """# Flags

<!-- Written by `python -m docs.flags`. To change a line, change the option's declaration. -->

The first tables have the flags that commands share, and `COMMAND --help-all` shows which of them a command takes. Most
are also keys of [`config.toml`](command-line.md#defaults) and keywords of [the API](api.md), with underscores:
`--max-tokens` is `max_tokens`.
"""


def flags_of(command):
    return [flag for flag in command.params if isinstance(flag, click.Option) and not flag.hidden]


def cells(flag):
    usage, meaning = flag.get_help_record(click.Context(commands))
    return f"`{usage}`", " ".join(meaning.split())


def table(title, header, rows):
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in [header, *rows]]
    return "\n".join([f"## {title}\n", lines[0], "|---" * len(header) + "|", *lines[1:], ""])


def page():
    every = dict(commands.commands) | {"models rm": commands.commands["models"].commands["rm"]}
    every |= {f"service {name}": commands.commands["service"].commands[name] for name in ("status", "logs")}
    rows_of = {name: [cells(flag) for flag in flags_of(command)] for name, command in every.items()}
    shared = {cells(flag): flag for name in ("run", "chat", "serve") for flag in flags_of(every[name])}
    sections = [OPENING]
    for title, flags in in_sections(list(shared.values())).items():
        sections.append(table(title, ["flag", "meaning"], list(map(cells, flags))))
    for name, rows in rows_of.items():
        if own := [row for row in rows if row not in shared]:
            sections.append(table(name, ["flag", "meaning"], own))
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
