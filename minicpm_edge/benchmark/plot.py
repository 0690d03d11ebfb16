"""A benchmark's result as a picture. It needs the `plot` extra."""

import importlib.util
import io
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minicpm_edge.benchmark.conditions import heading
from minicpm_edge.benchmark.results import Result
from minicpm_edge.benchmark.speed_tables import ARMS, decode_rate, values_of
from minicpm_edge.benchmark.statistics import Estimate, estimate
from minicpm_edge.errors import InputError
from minicpm_edge.files.saving import Output

_SUFFIXES = (".png", ".svg", ".pdf")
_CREATOR = "minicpm-edge bench"
_PICTURE = Output(f"a picture from `{_CREATOR}`", lambda data: _CREATOR.encode() in data)


def check_can_plot(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path} is not a kind of picture that can be drawn. End its name in {', '.join(_SUFFIXES)}.")
    if not importlib.util.find_spec("matplotlib"):
        raise InputError("--plot needs matplotlib. Install minicpm-edge with its extra: `uv tool install '.[plot]'`.")
    _PICTURE.check(path)


def _with_intervals(found: Sequence[Estimate | None]) -> tuple[list[float], list[list[float]]]:
    medians = [item.median if item else 0.0 for item in found]
    below = [item.median - item.low if item and item.low is not None else 0.0 for item in found]
    above = [item.high - item.median if item and item.high is not None else 0.0 for item in found]
    return medians, [below, above]


def _decoding(axes: Any, result: Result, sampling: str) -> None:
    samples = result.select(phase="decode", sampling=sampling)
    kinds = ["all", *values_of(samples, "kind")]
    for place, arm in enumerate(ARMS):
        rates = [decode_rate(s for s in samples if s.arm == arm and kind in ("all", s.kind)) for kind in kinds]
        medians, errors = _with_intervals(rates)
        axes.bar([index + (place - 1) * 0.27 for index in range(len(kinds))], medians, 0.27, yerr=errors, label=arm)
    axes.set_xticks(range(len(kinds)), kinds, parse_math=False)
    axes.set(title=f"Decoding, {sampling}", ylabel="tokens a second")
    axes.legend(frameon=False)


def _passes(axes: Any, result: Result) -> None:
    timed = result.pass_seconds[1:]
    medians, errors = _with_intervals([estimate([1000 * t[rows] for t in timed]) for rows in timed[0]])
    axes.errorbar([int(rows) for rows in timed[0]], medians, errors, marker="o")
    axes.set(title="The cost of a pass", xlabel="rows", ylabel="ms", ylim=(0, None))


def _series(axes: Any, result: Result, phase: str) -> None:
    samples = result.select(phase=phase)
    for arm in filter(ARMS.__contains__, values_of(samples, "arm")):
        own = [sample for sample in samples if sample.arm == arm]
        along = [
            s.timing.prompt_tokens if phase == "depth" else (s.at_seconds - samples[0].at_seconds) / 60 for s in own
        ]
        axes.plot(along, [s.timing.tokens_per_second for s in own], "o", label=arm, color=f"C{ARMS.index(arm)}")
    axes.set(xlabel="prompt tokens" if phase == "depth" else "minutes", ylabel="tokens a second", ylim=(0, None))
    axes.set_title("By context length" if phase == "depth" else "Sustained")
    axes.legend(frameon=False)


def _panels(result: Result) -> list[tuple[Any, ...]]:
    panels: list[tuple[Any, ...]] = [(_decoding, name) for name in values_of(result.select(phase="decode"), "sampling")]
    panels += [(_passes,)] if len(result.pass_seconds) > 1 else []
    panels += [(_series, "depth")] if len(result.settings["depths"]) > 1 and bool(result.select(phase="depth")) else []
    panels += [(_series, "sustained")] if result.select(phase="sustained") else []
    return panels


def plot(results: Sequence[Result], path: Path) -> None:
    """A row for each model."""
    from matplotlib.figure import Figure

    rows = list(map(_panels, results))
    figure = Figure(figsize=(4.4 * max(2, *map(len, rows)), 4.4 * len(rows)), layout="constrained")
    for result, panels, row in zip(results, rows, figure.subfigures(len(rows), squeeze=False)[:, 0], strict=True):
        row.suptitle(textwrap.fill("; ".join(heading([result])), 150), fontsize=8, parse_math=False)
        for index, (draw, *arguments) in enumerate(panels, start=1):
            draw(row.add_subplot(1, len(panels), index), result, *arguments)
    drawn = io.BytesIO()
    figure.savefig(drawn, format=path.suffix[1:].lower(), dpi=110, metadata={"Creator": _CREATOR})
    _PICTURE.write(path, drawn.getvalue())
