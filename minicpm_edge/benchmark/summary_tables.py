"""The two tables that a post opens with: how fast a build is, and how right."""

from collections.abc import Sequence
from statistics import mean

from minicpm_edge.benchmark.arms import DRAFT_OFF, DRAFT_ON
from minicpm_edge.benchmark.results import Result
from minicpm_edge.benchmark.speed_tables import (
    cold_first_token,
    cold_prefill,
    decode_rate,
    median_of,
    speedup,
    values_of,
)
from minicpm_edge.benchmark.statistics import Estimate
from minicpm_edge.benchmark.tables import Figure, Table, figure, gigabytes


def _median(found: Estimate | None, form: str, unit: str = "") -> Figure:
    return figure(found.median, text=f"{found.median:{form}}{unit}") if found else figure(None)


def summary(result: Result) -> Table:
    rows = []
    for depth in values_of(result.select(phase="depth"), "kind"):
        on, off = (result.select(phase="depth", kind=depth, arm=arm) for arm in (DRAFT_ON, DRAFT_OFF))
        rows.append(
            [
                depth,
                _median(median_of(on, cold_prefill), ",.0f"),
                _median(decode_rate(on), ".1f"),
                _median(median_of(on, cold_first_token), ".2f"),
                gigabytes(max((sample.timing.peak_bytes for sample in on), default=0) or None),
                _median(speedup(on, off) if result.model["draft"] else None, ".2f", "x"),
            ]
        )
    header = [
        "prompt tokens",
        "prefill tokens/s",
        "decode tokens/s",
        "first token, s",
        "peak memory, GB",
        "draft's gain",
    ]
    note = "Medians, greedy, with nothing cached for the prefill. The gain is decode speed with the draft over without."
    return Table("Summary", header, rows, note)


def _mean(values: Sequence[float], form: str) -> Figure:
    return figure(mean(values) if values else None, form)


def quality(result: Result) -> Table:
    cells: dict[str, str] = {}
    notes = []
    if result.fidelity:
        texts = result.fidelity["texts"].values()  # The widest build has none.
        cells["KL divergence"] = _mean([text["kl_divergence"] for text in texts], ".4f")
        cells["top-1 agreement"] = _mean([text["top1_agreement"] for text in texts], ".1%")
        notes.append(f"KL and agreement are against {result.fidelity['against']}, on English, Chinese and code.")
    if answers := result.answers:
        right = sum(answer["right"] for answer in answers)
        cells["right"] = figure(right / len(answers), text=f"{right / len(answers):.0%} ({right} of {len(answers)})")
        cells["ran away"] = _mean([answer["ran_away"] for answer in answers], ".0%")
        cells["seconds a right answer"] = figure(
            sum(answer["seconds"] for answer in answers) / right if right else None
        )
        notes.append("A reply runs away if it reaches the limit on its tokens. Wrong answers count in the seconds.")
    return Table("Quality", list(cells), [list(cells.values())] if cells else [], " ".join(notes))
