"""minicpm-edge chat"""

import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from minicpm_edge import Error, InputError, Text
from minicpm_edge.cli.chat.background import BackgroundLoad
from minicpm_edge.cli.chat.conversation import Conversation
from minicpm_edge.cli.chat.history import History, describe
from minicpm_edge.cli.chat.slash import run_slash_command
from minicpm_edge.cli.console import is_terminal, printable, say
from minicpm_edge.cli.render.views import open_view
from minicpm_edge.cli.settings import Settings, flags
from minicpm_edge.files import read_stream
from minicpm_edge.options import ASKING, LOADING, SYSTEM
from minicpm_edge.text.messages import for_template
from minicpm_edge.text.saved import load_messages


def _line_reader(history: History | None) -> Callable[[], str]:
    """Each call gives one message, or raises EOFError. Piped input is one message a line."""
    if sys.stdin.isatty():
        from minicpm_edge.cli.chat.line_editor import LineEditor

        return LineEditor(history.typed if history else None).read
    lines = read_stream(sys.stdin.buffer, "Standard input").split("\n")[::-1]

    def next_line() -> str:
        if not lines:
            raise EOFError
        return lines.pop()

    return next_line


def _recall(talk: Conversation, path: Path) -> None:
    say(f"Continuing {describe(path)}", dim=True)
    for message in for_template(talk.messages)[-2:]:
        if message["role"] == "user":
            click.echo(printable(f">>> {message['content'][-500:]}"))
        elif message["role"] == "assistant":
            with closing(open_view()) as view:
                view.show([Text(message["content"])])
    click.echo()


def _converse(talk: Conversation, read: Callable[[], str]) -> int:
    code = 0
    while True:
        try:
            line = read()
            if line.strip() and not (sys.stdin.isatty() and is_terminal(sys.stdout)):
                click.echo(printable(f">>> {line}"))
            told = run_slash_command(talk, line) if line.strip() else ""
            if told is None:
                talk.ask(line)
                if not sys.stdin.isatty() and talk.replies[-1].finish_reason == "cancelled":
                    return 130
            elif told:
                say(told + "\n")
        except EOFError:
            return code
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        except Error as error:
            if talk.load.failed:
                raise
            say(f"{error}\n", "red")
            code = 0 if sys.stdin.isatty() else 1


@click.command()
@click.option("--continue", "-c", "last", is_flag=True, help="Resume the last chat.")
@click.option("--resume", metavar="ID", help="Resume an older chat.")
@click.option("--list", "listing", is_flag=True, help="List the saved chats.")
@click.option("--delete", metavar="ID", help="Delete a saved chat.")
@click.option("--no-history", is_flag=True, help="Write nothing to disk.")
@flags(SYSTEM, ASKING, LOADING)
def chat(last: bool, resume: str | None, listing: bool, delete: str | None, no_history: bool, **given: Any) -> int:
    """Chat in the terminal. This is the default."""
    history = History()
    if delete is not None:
        doomed = history.find(delete)
        doomed.unlink()
        say(f"Deleted {doomed.stem}.")
        return 0
    if listing:
        for saved in history.newest_first():
            click.echo(printable(describe(saved)))
        return 0
    settings = Settings(given)
    path = history.find(resume) if resume is not None else next(iter(history.newest_first()), None) if last else None
    if last and not path:
        raise InputError("There is no chat to continue yet. Start one without --continue.")
    messages = load_messages(path) if path else []
    kept = None if no_history else history
    if kept:
        kept.create()
    with closing(BackgroundLoad(settings.loading)) as load:
        read = _line_reader(kept)
        load.wait_until_checked()
        talk = Conversation(load, settings.asking, kept)
        talk.start(messages, path)
        # A resumed chat keeps its own system prompt, unless a flag says otherwise.
        if (system := settings.flags.get("system") if path else settings.system) is not None:
            talk.set_system(system)
        if path:
            _recall(talk, path)
        elif sys.stdin.isatty():
            say("Type a message, or /help. Ctrl-D leaves.\n", dim=True)
        return _converse(talk, read)
