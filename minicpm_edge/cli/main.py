"""The entry point. Commands import what is heavy only when they run, so `--help` is instant."""

from typing import Any

import click
from click.shell_completion import CompletionItem

from minicpm_edge import __version__
from minicpm_edge.cli.commands.bench import bench
from minicpm_edge.cli.commands.cache import cache
from minicpm_edge.cli.commands.chat import chat
from minicpm_edge.cli.commands.completion import completion
from minicpm_edge.cli.commands.convert import converter
from minicpm_edge.cli.commands.doctor import doctor
from minicpm_edge.cli.commands.models import models
from minicpm_edge.cli.commands.pull import pull
from minicpm_edge.cli.commands.run import run
from minicpm_edge.cli.commands.serve import serve
from minicpm_edge.cli.commands.service import service
from minicpm_edge.cli.console import run_command


class _ChatByDefault(click.Group):
    def shell_complete(self, context: click.Context, typed: str) -> list[CompletionItem]:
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
        return super().parse_args(context, args)


@click.group(
    cls=_ChatByDefault,
    commands=[chat, run, serve, service, bench, pull, models, converter(), cache, doctor, completion],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, message="minicpm-edge %(version)s")
def commands() -> None:
    """MiniCPM5-2B with its DSpark draft, on this machine. With no command, it opens a chat."""


def main() -> None:
    run_command(commands, "minicpm-edge")
