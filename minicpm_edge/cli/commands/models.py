"""minicpm-edge models"""

from typing import Any

import click

from minicpm_edge import InputError
from minicpm_edge.cli.console import printable
from minicpm_edge.cli.flags import flags
from minicpm_edge.cli.settings import Settings
from minicpm_edge.files.sizes import human_size
from minicpm_edge.options import SOURCE, suggest

_CACHE_DIR = {"cache_dir": SOURCE["cache_dir"]}


@click.group(invoke_without_command=True)
@flags(_CACHE_DIR)
@click.pass_context
def models(context: click.Context, /, **given: Any) -> None:
    """List the downloaded models that can be run, or delete one."""
    from minicpm_edge.checkpoint.hub.inventory import cached_models

    context.obj = Settings(given).loading.get("cache_dir")
    if context.invoked_subcommand:
        return
    found = cached_models(context.obj)
    whole = {"built in", *(model.repo for model in found if model.kind == "draft")}
    rows = [("NAME", "REPO", "SIZE", "DRAFT")]
    for model in found:
        draft = (
            f"{model.draft}{'' if model.draft in whole else ' (not downloaded yet)'}" if model.draft else "none known"
        )
        note = {"model": draft, "draft": "(is a draft)", "incomplete": "(not whole: pull it again, or remove it)"}[
            model.kind
        ]
        rows.append((model.name, (model.repo if model.repo != model.name else ""), human_size(model.nbytes), note))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    click.echo(printable(table) if found else "No models are downloaded yet. `minicpm-edge pull` fetches one.")


@models.command()
@click.argument("name")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@flags(_CACHE_DIR)
@click.pass_context
def rm(context: click.Context, name: str, yes: bool, cache_dir: str | None) -> int:
    """Delete a downloaded model. Its draft, which others may use, stays until it is named too."""
    from minicpm_edge.checkpoint.hub.inventory import cached_models, delete

    known = {key: model for model in cached_models(cache_dir or context.obj) for key in (model.name, model.repo)}
    if name not in known:
        raise InputError(
            f"No downloaded model is named {name!r}. {suggest(name, known) if known else 'There are none.'}"
        )
    model = known[name]
    try:
        agreed = yes or click.confirm(printable(f"Delete {model.repo} ({human_size(model.nbytes)})?"), err=True)
    except click.Abort:
        agreed = False
    if not agreed:
        raise InputError(f"{model.repo} was not deleted. To delete it without being asked, add --yes.")
    delete(model)
    click.echo(printable(f"Deleted {model.repo}."))
    return 0
