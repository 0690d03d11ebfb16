"""What the two converters share: their flags, and how they get and describe a source."""

import math
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import click

from minicpm_edge import Progress
from minicpm_edge.checkpoint.configs import ConfigFile, read_config
from minicpm_edge.checkpoint.inspection import Checkpoint, Config, inspect
from minicpm_edge.checkpoint.shapes import Shapes, is_matrix
from minicpm_edge.checkpoint.sources import HubSettings, ModelSource, Wanted, locate
from minicpm_edge.cli.console import LoadDisplay, say
from minicpm_edge.files import human_size

Command = TypeVar("Command", bound=Callable[..., Any])


def conversion_flags(command: Command) -> Command:
    for flag in (
        click.option("--report/--no-report", default=True, help="Measure what the conversion cost."),
        click.option("--force", is_flag=True, help="Replace OUT if it exists."),
        click.option("--revision", help="A branch, tag or commit of a source on the hub."),
        click.argument("out", type=click.Path(path_type=Path)),
        click.argument("source"),
    ):
        command = flag(command)
    return command


def fetch_source(
    name: str, revision: str | None, wanted: Wanted, parse: Callable[[ConfigFile], Config]
) -> tuple[ModelSource, Checkpoint[Config]]:
    source = locate(name, wanted, HubSettings(), revision)
    file = read_config(source.folder)
    config = parse(file)
    with closing(LoadDisplay()) as display:
        if source.notice:
            display(Progress("notice", source.notice))
        source.fetch(display)
    return source, inspect(file, config)


def warn_of_requantizing(stored: Checkpoint[Any]) -> None:
    say(f"{stored.folder} is already quantized to {stored.bits} bits. The bf16 source gives a better result.", "yellow")


def packed_size(shapes: Shapes, bits_of: Callable[[str], int], group_size: int) -> int:
    """Each group adds a 16-bit scale and bias."""
    widths = {name: bits_of(name) if is_matrix(shape) else 16 for name, shape in shapes.items()}
    return int(sum(math.prod(shapes[name]) * min(16, bits + 32 / group_size) for name, bits in widths.items()) / 8)


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in ("quantization", "quantization_config")}


def print_sizes(out: Path, report: dict[str, Any]) -> None:
    click.echo(f"Wrote {out}\nSize: {human_size(report['bytes_before'])} -> {human_size(report['bytes_after'])}")
