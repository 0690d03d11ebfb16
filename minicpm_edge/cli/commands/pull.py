"""minicpm-edge pull"""

from contextlib import closing
from typing import Any

import click

from minicpm_edge.cli.console import LoadDisplay, printable
from minicpm_edge.cli.flags import flags
from minicpm_edge.cli.settings import Settings
from minicpm_edge.options import SOURCE


@click.command()
@click.argument("name", required=False, metavar="[MODEL]")
@flags(SOURCE)
def pull(name: str | None, **given: Any) -> None:
    """Fetch or update a model and its draft, and print their folders."""
    from minicpm_edge.checkpoint.pair import fetch_pair

    if name and given["model"]:
        raise click.UsageError("The model is named twice. Give MODEL or --model.")
    settings = Settings(given | {"model": name or given["model"]})
    wanted, hub = settings.loading, settings.hub(refresh=True)
    with closing(LoadDisplay()) as display:
        pair = fetch_pair(
            wanted.get("model", SOURCE["model"].default),
            wanted.get("draft", "auto"),
            wanted.get("revision"),
            hub,
            display,
            wanted.get("adapter"),
        )
    for source in filter(None, (pair.target_source, pair.draft_source)):
        click.echo(printable(str(source.folder)))
