"""`run --dry-run`: the message as the model would get it, and its tokens. Only the tokenizer is fetched and loaded."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import click

from minicpm_edge.checkpoint.sources import TARGET_FILES, is_cached, locate
from minicpm_edge.cli.console import LoadDisplay, printable, say
from minicpm_edge.cli.settings import Settings
from minicpm_edge.options import LOADING, ResolvedOptions
from minicpm_edge.text.prompt.attachments import Attachment, compose
from minicpm_edge.text.tokenizer import Tokenizer

_WITHOUT_WEIGHTS = replace(TARGET_FILES, weights=lambda folder, listing, name: [])


def _tokenizer(settings: Settings) -> Tokenizer:
    wanted, hub = ResolvedOptions(LOADING, settings.loading), settings.hub()
    # A newer revision, fetched without its weights, must not take the place of a whole one.
    hub = replace(hub, offline=hub.offline or is_cached(str(wanted.model), hub, wanted.revision))
    with closing(LoadDisplay()) as display:
        source = locate(wanted.model, _WITHOUT_WEIGHTS, hub.telling(display), wanted.revision)
        source.fetch(display)
    return Tokenizer(source.folder / "tokenizer.json")


def show_message(settings: Settings, attached: Sequence[Attachment], typed: str) -> None:
    """The text comes first, since it needs no model and no network."""
    click.echo(printable(message := compose(*attached, typed)))
    tokenizer = _tokenizer(settings)
    parts = [*attached, *([("the prompt", typed)] if typed.strip() else []), ("in all", message)]
    say("\n".join(f"{len(tokenizer.encode(text)):>9,} tokens  {name}" for name, text in parts))
