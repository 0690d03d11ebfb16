"""The tables that a report opens with: how fast a build is, what its draft gains, and how right it is."""

from collections.abc import Sequence
from statistics import mean

from minicpm_edge.benchmark.arms import DRAFT_ON
from minicpm_edge.benchmark.results import Result
from minicpm_edge.benchmark.speed_tables import (
    ARMS,
    cold_first_token,
    cold_prefill,
    decode_rate,
    inter_token_latency,
    median_of,
    speedup,
    values_of,
)
from minicpm_edge.benchmark.statistics import Estimate
from minicpm_edge.benchmark.tables import Figure, ResultTable, figure, gigabytes, shown


def _median(found: Estimate | None, form: str, unit: str = "") -> Figure:
    return figure(found.median, text=f"{found.median:{form}}{unit}") if found else figure(None)


def summary(result: Result) -> ResultTable:
    rows = []
    for depth in values_of(result.select(phase="depth"), "kind"):
        samples = result.select(phase="depth", kind=depth, arm=DRAFT_ON)
        rows.append(
            [
                depth,
                _median(median_of(samples, cold_prefill), ",.0f"),
                _median(decode_rate(samples), ".1f"),
                _median(median_of(samples, cold_first_token), ".2f"),
                *(inter_token_latency(samples, rank, beyond=1) for rank in (50, 95)),
                gigabytes(max((sample.timing.peak_bytes for sample in samples), default=0) or None),
            ]
        )
    header = [
        "prompt tokens",
        "prefill tokens/s",
        "decode tokens/s",
        "first token, s",
        "ITL p50, ms",
        "ITL p95, ms",
        "peak memory, GB",
    ]
    note = (
        "Medians, greedy, with nothing cached for the prefill. ITL is the inter-token latency: the gap between two "
        "tokens as a stream delivers them. The tokens of one round arrive together."
    )
    return ResultTable("Summary", header, rows, note)


def draft_gain(result: Result) -> ResultTable:
    """One figure for the whole run. The detailed tables split it by sampling and by kind of prompt."""
    phase = "decode" if result.select(phase="decode") else "depth"
    on, off, peer = (result.select(phase=phase, arm=arm) for arm in ARMS)
    row = [
        *(shown(decode_rate(samples)) for samples in (on, off, peer)),
        shown(speedup(on, off) if result.model["draft"] else None, 2, unit="x"),
        shown(speedup(on, peer), 2, unit="x"),
    ]
    note = (
        "Medians over all prompts, with 95% intervals. A gain is the median ratio of two speeds on the same prompt. "
        "--details splits these by sampling and by kind of prompt."
    )
    header = [*ARMS, "draft's gain", "gain over mlx-lm"]
    return ResultTable("Decoding, tokens a second", header, [[*row]] if on else [], note)


def _mean(values: Sequence[float], form: str) -> Figure:
    return figure(mean(values) if values else None, form)


def quality(result: Result) -> ResultTable:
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
    return ResultTable("Quality", list(cells), [list(cells.values())] if cells else [], " ".join(notes))
