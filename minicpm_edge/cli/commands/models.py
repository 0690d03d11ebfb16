"""minicpm-edge models"""

from collections.abc import Sequence
from typing import Any

import click

from minicpm_edge import InputError
from minicpm_edge.cli.console import printable
from minicpm_edge.cli.flags import flags
from minicpm_edge.cli.settings import Settings
from minicpm_edge.files.sizes import human_size
from minicpm_edge.options import SOURCE, suggest

_CACHE_DIR = {"cache_dir": SOURCE["cache_dir"]}
# docs/models.md has the sources.
_BUILDS = [
    ("BUILD", "DOWNLOAD", "SPEED", "KL FROM BF16", "HUMANEVAL+"),
    ("8bit (default)", "2.67 GB", "1x", "0.004", "86.0"),
    ("4bit", "1.42 GB", "1.1 to 1.25x", "0.32", "34.1"),
    ("bf16", "5.03 GB", "about 0.55x", "0", "-"),
]
_SOURCES = """Speeds are our estimates for a Mac. The rest was measured by others, on other builds of these widths:
KL in hdae/karume's notes, and HumanEval+ with thinking in OpenBMB/MiniCPM#374.
`minicpm-edge convert bf16 ./mine` makes a calibrated build of 4bit's size."""


def _aligned(rows: Sequence[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return printable("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


@click.group(invoke_without_command=True)
@flags(_CACHE_DIR)
@click.pass_context
def models(context: click.Context, /, **given: Any) -> None:
    """List the downloaded models and what each build costs, or delete one."""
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
    click.echo(_aligned(rows) if found else "No models are downloaded yet. `minicpm-edge pull` fetches one.")
    # On stderr, so that a script reads only what is downloaded.
    click.echo(f"\n{_aligned(_BUILDS)}\n{_SOURCES}", err=True)


@models.command()
@click.argument("name")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@flags(_CACHE_DIR)
@click.pass_context
def rm(context: click.Context, name: str, yes: bool, cache_dir: str | None) -> int:
    """Delete a downloaded model. Its draft, which others may use, stays until it is named too."""
    from minicpm_edge.checkpoint.hub.inventory import cached_models, remove_repo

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
    remove_repo(model.repo, cache_dir or context.obj)
    click.echo(printable(f"Deleted {model.repo}."))
    return 0
