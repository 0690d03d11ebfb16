"""The entry point. Only the command that runs is imported, and it imports what is heavy only when it needs it."""

import os
import shlex
from collections import UserDict
from difflib import get_close_matches
from importlib import import_module
from typing import Any

import click
from click.shell_completion import CompletionItem

from minicpm_edge import __version__
from minicpm_edge.cli.console import run_command

_SECTIONS = {
    "Use the model": ("chat", "run", "serve", "service"),
    "Manage models": ("pull", "models", "convert"),
    "Check and set up": ("doctor", "bench", "cache", "completion"),
}
_NAMES = [name for names in _SECTIONS.values() for name in names]
_EXAMPLES = [
    ("minicpm-edge", "Chat."),
    ("minicpm-edge --model demo", "Chat with a small demo model."),
    ('minicpm-edge run -f lease.pdf "When?"', "Ask about a file."),
]
# Ollama's commands, and ours that do their work.
_OLLAMAS = {
    **dict.fromkeys(("list", "ls"), "models"),
    **dict.fromkeys(("ps", "status", "show"), "service status"),
    **{word: f"service {word}" for word in ("start", "stop", "logs")},
    "rm": "models rm",
    "create": "convert",
}


class _Imported(UserDict[str, Any]):
    """Each command, from the module that it is listed with."""

    def __getitem__(self, name: str) -> click.Command:
        command: click.Command = getattr(import_module(self.data[name]), name)
        return command


def _is_meant_as_a_command(word: str) -> bool:
    return " " not in word and bool(get_close_matches(word, _NAMES, cutoff=0.7))


class _ChatByDefault(click.Group):
    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            formatter.write_dl(_EXAMPLES, col_max=40)
        for title, names in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name, self.commands[name].get_short_help_str(100)) for name in names])
        formatter.write_paragraph()
        formatter.write_text("Each command has its own --help. --version prints the version.")

    def shell_complete(self, context: click.Context, typed: str) -> list[CompletionItem]:
        chat = self.commands["chat"]
        of_chat = chat.shell_complete(click.Context(chat), typed) if typed.startswith("-") else []
        return super().shell_complete(context, typed) + of_chat

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:  # The reader has all that it wants.
            return 0

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        if context.resilient_parsing and not args:
            return super().parse_args(context, args)  # The shell is completing a command's name.
        if not args or (args[0].startswith("-") and args[0] not in ("-h", "--help", "--version")):
            args = ["chat", *args]
        elif args[0] in _OLLAMAS and len(args) <= 2 and not context.resilient_parsing:
            raise click.UsageError(f"There is no command {args[0]}. Use: minicpm-edge {_OLLAMAS[args[0]]}", context)
        elif not (context.resilient_parsing or args[0].startswith("-") or _is_meant_as_a_command(args[0])):
            raise click.UsageError(
                f"That is not a command. To ask it as a question, use: minicpm-edge run {shlex.join(args)}", context
            )
        return super().parse_args(context, args)


@click.group(
    cls=_ChatByDefault,
    commands=_Imported({name: f"minicpm_edge.cli.commands.{name}" for name in _NAMES}),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(__version__, message="minicpm-edge %(version)s")
def commands() -> None:
    """Run MiniCPM5-2B on this machine. With no command, it opens a chat."""


def main() -> None:
    # GNOME's settings write socks://, which the HTTP library refuses.
    for name, value in os.environ.items():
        if name.lower().endswith("_proxy") and value.startswith("socks://"):
            os.environ[name] = value.replace("socks", "socks5", 1)
    run_command(commands, "minicpm-edge")
