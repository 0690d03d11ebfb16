"""minicpm-edge run"""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from minicpm_edge import Chat, Engine, Event, InputError, Notice, Reply, Stream
from minicpm_edge.cli.attachments import attachment, compose, expand, names_for
from minicpm_edge.cli.console import is_terminal, say
from minicpm_edge.cli.each import Each
from minicpm_edge.cli.flags import complete_path, flags
from minicpm_edge.cli.history import History
from minicpm_edge.cli.render.playback import play, summary, why_cut
from minicpm_edge.cli.render.views import PlainView, open_view
from minicpm_edge.cli.saved_chats import complete_id, delete_saved, list_and_delete_flags, list_saved, remembered
from minicpm_edge.cli.settings import Settings
from minicpm_edge.cli.stdio import piped_lines, piped_text
from minicpm_edge.options import ENCODING, HISTORY, LOADING, REQUEST, SAMPLING, SYSTEM


class _NoticesOnly(PlainView):
    def show(self, events: Sequence[Event]) -> None:
        super().show([event for event in events if isinstance(event, Notice)])


def _lasting(settings: dict[str, Any]) -> dict[str, Any]:
    """A follow-up keeps the model and its manner. A schema or a limit belonged to the question that had it."""
    return {name: value for name, value in settings.items() if name in (*LOADING, *SAMPLING, "think")}


def _show(engine: Engine, stream: Stream, as_json: bool, trace: bool) -> Reply:
    reply = play(stream, _NoticesOnly() if as_json else open_view(), trace)
    if as_json:
        click.echo(json.dumps(asdict(reply)))
    if cut := why_cut(reply, engine.info.max_context):
        say(cut, "yellow")
    if is_terminal(sys.stderr) and not as_json:
        say(summary(reply, engine.info.max_context), dim=True)
    return reply


def _exit_code(reply: Reply) -> int:
    return 130 if reply.finish_reason == "cancelled" else 0


def _keep_in_file(chat: Chat, path: Path, existed: bool, history: History | None) -> None:
    """Where the file cannot take the turn, the history does."""
    try:
        chat.save(path, replace=existed)
    except InputError as error:
        copy = history.save(chat, "runs", None) if history else None
        raise InputError(f"{error} This turn is kept as the run {copy.stem}." if copy else str(error)) from None


class _Run(click.Command):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        """A shell expands `--file *.py` into several words, and all but the first would become the prompt."""
        words = args[: args.index("--")] if "--" in args else args
        for flag, following in zip(words, words[2:], strict=False):
            is_a_path = os.path.isfile(following) or ("/" in following and os.path.exists(following))
            if flag == "--file" and is_a_path and not context.resilient_parsing:
                raise click.UsageError(
                    f"--file takes one path, and {following} follows it. Quote a glob, as in --file 'src/*.py', or "
                    "repeat --file. If that is a word of the prompt, put -- before it.",
                    context,
                )
        return super().parse_args(context, args)


@click.command(cls=_Run)
@click.argument("prompt", nargs=-1)
@click.option(
    "--file",
    "files",
    multiple=True,
    metavar="PATH",
    shell_complete=complete_path,
    help="Add a text file, or a quoted glob. May be repeated.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the whole reply as one JSON object.")
@click.option("--each", is_flag=True, help="Answer every line of standard input: plain text, or JSON Lines.")
@click.option("--continue", "-c", "last", is_flag=True, help="Go on from the last run.")
@click.option("--resume", metavar="ID", shell_complete=complete_id, help="Go on from a saved chat.")
@click.option(
    "--chat", "kept_in", type=click.Path(dir_okay=False, path_type=Path), help="Keep a conversation in this file."
)
@list_and_delete_flags
@flags(HISTORY, ENCODING, SYSTEM, REQUEST, LOADING)
def run(
    prompt: tuple[str, ...],
    files: tuple[str, ...],
    as_json: bool,
    each: bool,
    last: bool,
    resume: str | None,
    kept_in: Path | None,
    listing: bool,
    delete: str | None,
    **given: Any,
) -> int:
    """Answer one prompt, with whatever is piped in before it."""
    history = History()
    if delete is not None:
        delete_saved(history, delete)
        return 0
    if listing:
        list_saved(history, "runs", prompt)
        return 0
    if each + last + (resume is not None) + bool(kept_in) > 1:
        raise click.UsageError("Give only one of --each, --continue, --resume and --chat.")
    if kept_in and not kept_in.parent.is_dir():
        raise InputError(f"Cannot write {kept_in}: its folder does not exist. Create it first.")
    source = (
        kept_in
        if kept_in and os.path.exists(kept_in) and kept_in.stat().st_size
        else history.to_resume("runs", last, resume)
    )
    saved = remembered(source)
    settings = Settings(given, _lasting(saved), trusted=not kept_in)
    settings.loading["prompt_cache"] = history.cache_for(settings)
    paths, trace = expand(files), settings.request.get("trace", False)
    attached = [attachment(path, name, settings.encoding) for path, name in zip(paths, names_for(paths), strict=True)]
    if each:
        if trace:
            raise click.UsageError("--trace follows one reply, and --each writes many. Leave one of them out.")
        if sys.stdin.isatty():
            raise click.UsageError("--each answers the lines of standard input. Pipe them in, or add < FILE.")
        with settings.load_engine() as engine:
            return Each(engine, settings, attached, " ".join(prompt)).run(
                piped_lines(settings.encoding, impatient=True), as_json
            )
    message = compose(*attached, piped_text(settings.encoding), " ".join(prompt))
    if not message:
        raise click.UsageError('There is no prompt. Give one, as in `minicpm-edge run "Hello"`, or pipe text in.')
    with settings.load_engine() as engine:
        if settings.request.get("raw") and not (source or kept_in):
            return _exit_code(_show(engine, engine.stream(message, **settings.request), as_json, trace))
        chat = engine.load_chat(source) if source else engine.chat(system=settings.system)
        if source and "system" in settings.flags:
            chat.messages = engine.chat(system=settings.system, messages=chat.messages).messages
        chat.metadata["settings"] = saved | _lasting(settings.to_remember())
        reply = _show(engine, chat.stream(message, **settings.request), as_json, trace)
        if kept_in:
            _keep_in_file(chat, kept_in, bool(source), history if settings.history else None)
        elif settings.history:
            history.save(chat, "chats" if source and source.parent.name == "chats" else "runs", source)
    return _exit_code(reply)
