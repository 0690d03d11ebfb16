"""Time and peak memory of converting random weights at MiniCPM5's real shapes."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import click

from bench.common import out_flag, publish
from bench.synthetic import draft_values, target_values, write_model
from minicpm_edge import Error
from minicpm_edge.benchmark.tables import ResultTable
from minicpm_edge.files.sizes import human_size


def _convert(kind: str, config: dict[str, object], scratch: Path) -> list[str]:
    source, out = scratch / kind, scratch / f"{kind}-4bit"
    # In another process, since a child's peak memory starts from its parent's.
    writer = multiprocessing.get_context("spawn").Process(target=write_model, args=(source, config))
    writer.start()
    writer.join()
    began = perf_counter()
    process = subprocess.Popen([sys.executable, "-m", f"convert.{kind}", source, out, "--bits", "4"], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise Error(f"Converting the {kind} failed. Its own error is above.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    sizes = [sum(file.stat().st_size for file in folder.glob("*.safetensors")) for folder in (source, out)]
    return [kind, *map(human_size, [*sizes, peak]), f"{perf_counter() - began:.0f}"]


@click.command()
@out_flag
def conversion(out: Path | None) -> None:
    """Convert random weights at MiniCPM5's shapes. It needs 10 GB of temporary disk, and 80 minutes on two cores."""
    with tempfile.TemporaryDirectory() as scratch:
        configs = {"target": target_values(), "draft": draft_values(target_values())}
        rows = [_convert(kind, config, Path(scratch)) for kind, config in configs.items()]
    header = ["model", "bf16", "4-bit", "peak resident", "seconds"]
    publish(
        "conversion",
        [ResultTable("Converting to 4 bits, the target's calibration and report included", header, rows)],
        out,
    )
