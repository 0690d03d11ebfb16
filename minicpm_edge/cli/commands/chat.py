"""minicpm-edge chat"""

import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any

import click

from minicpm_edge import Error, InputError
from minicpm_edge.cli.attachments import attach
from minicpm_edge.cli.background import BackgroundLoad
from minicpm_edge.cli.chat.conversation import Conversation
from minicpm_edge.cli.chat.slash import add_attachments, run_slash_command
from minicpm_edge.cli.chat.switching import recall
from minicpm_edge.cli.config import prompt_flag
from minicpm_edge.cli.console import is_terminal, printable, say
from minicpm_edge.cli.flags import file_flag, flags
from minicpm_edge.cli.history import History
from minicpm_edge.cli.saved_chats import (
    complete_id,
    delete_saved,
    list_and_delete_flags,
    list_saved,
    remembered,
)
from minicpm_edge.cli.settings import Settings
from minicpm_edge.cli.stdio import piped_lines
from minicpm_edge.cli.toolbox import Toolbox
from minicpm_edge.options import ENCODING, HISTORY, LOADING, REQUEST, SYSTEM, TOOLING


def _line_reader(history: History | None, encoding: str | None) -> Callable[[str], str]:
    """Each call gives one message, or raises EOFError. Piped input is one message a line."""
    if sys.stdin.isatty():
        from minicpm_edge.cli.chat.line_editor import LineEditor

        return LineEditor(history.typed() if history else []).read
    lines = piped_lines(encoding)

    def next_line(start: str) -> str:
        line = next(lines, EOFError())
        if isinstance(line, Exception):
            raise line
        return line

    return next_line


def _converse(talk: Conversation, read: Callable[[str], str]) -> int:
    code = 0
    while True:
        line = ""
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
        finally:
            if line.strip() and sys.stdin.isatty():
                talk.note_typed(line)


@click.command()
@click.argument("words", nargs=-1)
@file_flag
@prompt_flag
@click.option("--continue", "-c", "last", is_flag=True, help="Resume the last chat, with its model and settings.")
@click.option("--resume", metavar="ID", shell_complete=complete_id, help="Resume an older chat.")
@list_and_delete_flags
@flags(HISTORY, ENCODING, SYSTEM, REQUEST, TOOLING, LOADING, without=("raw",))
def chat(
    words: tuple[str, ...],
    files: tuple[str, ...],
    last: bool,
    resume: str | None,
    listing: bool,
    delete: str | None,
    **given: Any,
) -> int:
    """Chat in the terminal. This is the default."""
    history = History()
    if words and not listing:
        raise click.UsageError("Words go with --list. To ask one question, use `minicpm-edge run`.")
    if delete is not None:
        delete_saved(history, delete)
        return 0
    if listing:
        list_saved(history, "chats", words)
        return 0
    path = history.to_resume("chats", last, resume)
    settings = Settings(given, remembered(path))
    settings.loading["prompt_cache"] = history.cache_for(settings)
    kept = history if settings.history else None
    try:
        history.create("chats") if kept else None
    except InputError as error:
        say(str(error), "yellow")
        kept = None
    attached = attach(files, settings.encoding)
    with closing(Toolbox(settings)) as toolbox, closing(BackgroundLoad(settings.engine)) as load:
        read = _line_reader(kept, settings.encoding)
        load.wait_until_checked()
        talk = Conversation(load, settings, kept, toolbox)
        talk.start(path, in_history=bool(path and path.parent.name == "chats"))
        # A resumed chat keeps its own system prompt, unless a flag says otherwise.
        if (system := settings.flags.get("system") if path else settings.system) is not None:
            talk.set_system(system)
        if attached:
            say(add_attachments(talk, attached), dim=True)
        talk.warm()
        if path:
            recall(talk, path)
        elif sys.stdin.isatty():
            say("Type a message, or /help. Ctrl-D leaves.\n", dim=True)
        with closing(talk):
            return _converse(talk, read)
