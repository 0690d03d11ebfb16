"""minicpm-edge chat"""

import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from minicpm_edge import Error, InputError, Text
from minicpm_edge.cli.background import BackgroundLoad
from minicpm_edge.cli.chat.conversation import Conversation
from minicpm_edge.cli.chat.slash import run_slash_command
from minicpm_edge.cli.console import is_terminal, printable, say
from minicpm_edge.cli.flags import flags
from minicpm_edge.cli.history import History, complete_id, describe, remembered
from minicpm_edge.cli.render.views import open_view
from minicpm_edge.cli.settings import Settings
from minicpm_edge.cli.stdio import piped_lines
from minicpm_edge.options import ASKING, LOADING, SYSTEM
from minicpm_edge.text.history import for_template


def _line_reader(history: History | None) -> Callable[[str], str]:
    """Each call gives one message, or raises EOFError. Piped input is one message a line."""
    if sys.stdin.isatty():
        from minicpm_edge.cli.chat.line_editor import LineEditor

        return LineEditor(history.typed if history else None).read
    lines = piped_lines()

    def next_line(start: str) -> str:
        line = next(lines, EOFError())
        if isinstance(line, Exception):
            raise line
        return line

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


def _converse(talk: Conversation, read: Callable[[str], str]) -> int:
    code = 0
    while True:
        try:
            start, talk.handed_back = talk.handed_back, ""
            line = read(start)
            if line.strip() and not (sys.stdin.isatty() and is_terminal(sys.stdout)):
                click.echo(printable(f">>> {line}"))
            told = run_slash_command(talk, line) if line.strip() else ""
            if told is None:
                talk.ask(line)
                if not sys.stdin.isatty() and talk.last_reply and talk.last_reply.finish_reason == "cancelled":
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
@click.argument("words", nargs=-1)
@click.option("--continue", "-c", "last", is_flag=True, help="Resume the last chat, with its model and settings.")
@click.option("--resume", metavar="ID", shell_complete=complete_id, help="Resume an older chat.")
@click.option("--list", "listing", is_flag=True, help="List the saved chats, or those that hold all the WORDS.")
@click.option(
    "--delete", metavar="ID", shell_complete=complete_id, help="Delete a chat, and its part of the prompt cache."
)
@click.option("--no-history", is_flag=True, help="Write nothing to disk.")
@flags(SYSTEM, ASKING, LOADING, without=("raw",))
def chat(
    words: tuple[str, ...],
    last: bool,
    resume: str | None,
    listing: bool,
    delete: str | None,
    no_history: bool,
    **given: Any,
) -> int:
    """Chat in the terminal. This is the default."""
    history = History()
    if words and not listing:
        raise click.UsageError("Words go with --list. To ask one question, use `minicpm-edge run`.")
    if delete is not None:
        doomed = history.find(delete)
        history.delete(doomed)
        say(f"Deleted {doomed.stem}.")
        return 0
    if listing:
        for line in filter(None, (describe(saved, words) for saved in history.newest_first("chats"))):
            click.echo(printable(line))
        return 0
    path = history.to_resume("chats", last, resume)
    settings = Settings(given, remembered(path))
    settings.use_prompt_cache(not no_history)
    kept = None if no_history else history
    try:
        history.create("chats") if kept else None
    except InputError as error:
        say(str(error), "yellow")
        kept = None
    with closing(BackgroundLoad(settings.loading)) as load:
        read = _line_reader(kept)
        load.wait_until_checked()
        talk = Conversation(load, settings, kept)
        talk.start(path, in_history=bool(path and path.parent.name == "chats"))
        # A resumed chat keeps its own system prompt, unless a flag says otherwise.
        if (system := settings.flags.get("system") if path else settings.system) is not None:
            talk.set_system(system)
        talk.warm()
        if path:
            _recall(talk, path)
        elif sys.stdin.isatty():
            say("Type a message, or /help. Ctrl-D leaves.\n", dim=True)
        return _converse(talk, read)
