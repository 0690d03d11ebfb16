"""minicpm-edge pull"""

from typing import Any

import click

from minicpm_edge.cli.console import printable
from minicpm_edge.cli.flags import flags
from minicpm_edge.cli.help import HelpfulCommand
from minicpm_edge.cli.settings import Settings
from minicpm_edge.options import SOURCE


@click.command(cls=HelpfulCommand, examples=["minicpm-edge pull", "minicpm-edge pull 4bit"])
@click.argument("name", required=False, metavar="[MODEL]")
@flags(SOURCE)
def pull(name: str | None, **given: Any) -> None:
    """Fetch or update a model and its draft, and print their folders."""
    if name and given["model"]:
        raise click.UsageError("The model is named twice. Give MODEL or --model.")
    pair = Settings(given | {"model": name or given["model"]}).fetch(refresh=True)
    for source in filter(None, (pair.target_source, pair.draft_source)):
        click.echo(printable(str(source.folder)))
