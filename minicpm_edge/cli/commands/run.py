"""minicpm-edge run"""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

from minicpm_edge import Event, Notice
from minicpm_edge.cli.attachments import attachment, compose
from minicpm_edge.cli.console import is_terminal, say
from minicpm_edge.cli.render.playback import play, summary
from minicpm_edge.cli.render.views import PlainView, open_view
from minicpm_edge.cli.settings import Settings, flags
from minicpm_edge.files import read_stream
from minicpm_edge.options import ASKING, LOADING, SYSTEM


class _NoticesOnly(PlainView):
    def show(self, events: Sequence[Event]) -> None:
        super().show([event for event in events if isinstance(event, Notice)])


def _piped_text() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    return read_stream(sys.stdin.buffer, "Standard input").strip("\n")


@click.command()
@click.argument("prompt", nargs=-1)
@click.option("--file", "files", multiple=True, metavar="PATH", help="Add a text file. May be repeated.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole reply as one JSON object.")
@flags(SYSTEM, ASKING, LOADING)
def run(prompt: tuple[str, ...], files: tuple[str, ...], as_json: bool, **given: Any) -> int:
    """Answer one prompt, with whatever is piped in before it."""
    settings = Settings(given)
    message = compose(*map(attachment, files), _piped_text(), " ".join(prompt))
    if not message:
        raise click.UsageError('There is no prompt. Give one, as in `minicpm-edge run "Hello"`, or pipe text in.')
    with settings.load_engine() as engine:
        stream = engine.chat(system=settings.system).stream(message, **settings.asking)
        try:
            reply = play(stream, _NoticesOnly() if as_json else open_view())
            if as_json:
                click.echo(json.dumps(asdict(reply)))
            elif is_terminal(sys.stderr):
                say(summary(reply, engine.info.max_context), dim=True)
        except BrokenPipeError:
            # The reader has all that it wants. Python's own flush at exit must not complain either.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
    return 130 if reply.finish_reason == "cancelled" else 0
