"""minicpm-edge cache"""

import click

from minicpm_edge.cli.console import printable
from minicpm_edge.files import human_size
from minicpm_edge.runtime.prompt_cache.folder import CacheFolder, default_folder


@click.command()
@click.argument("action", type=click.Choice(["clear"]), required=False)
@click.option("--clear", is_flag=True, help="Delete all of it. It is made again as prompts are read.")
def cache(action: str | None, clear: bool) -> None:
    """Show the size of the prompt cache, or clear it."""
    folder = CacheFolder(default_folder())
    before = folder.size()
    if action or clear:
        folder.remove(folder.names())
        click.echo(f"Freed {human_size(before - folder.size())}.")
    click.echo(printable(f"The prompt cache in {folder.path} holds {human_size(folder.size())}."))
