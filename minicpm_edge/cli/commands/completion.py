"""minicpm-edge completion"""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["zsh", "bash", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that makes a shell complete commands, flags and chat ids."""
    completer = get_completion_class(shell)
    assert completer
    click.echo(completer(context.find_root().command, {}, "minicpm-edge", "_MINICPM_EDGE_COMPLETE").source())
