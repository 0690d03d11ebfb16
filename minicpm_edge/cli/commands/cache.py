"""minicpm-edge cache"""

import click

from minicpm_edge.cli.console import printable
from minicpm_edge.cli.history import History
from minicpm_edge.files.sizes import human_size


@click.command()
@click.option("--clear", is_flag=True, help="Delete all of it. It is made again as prompts are read.")
def cache(clear: bool) -> None:
    """Show the size of the prompt cache, or clear it."""
    history = History()
    folders = history.caches(with_servers=True)
    if clear:
        before = sum(folder.size() for folder in folders)
        history.clear_caches()
        click.echo(f"Freed {human_size(before - sum(folder.size() for folder in folders))}.")
    for folder in folders:
        if folder is folders[0] or folder.size():
            click.echo(printable(f"The prompt cache in {folder.path} holds {human_size(folder.size())}."))
