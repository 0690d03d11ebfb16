"""A benchmark's samples as tables of how speculation went."""

from collections.abc import Sequence
from statistics import mean
from typing import Any

from minicpm_edge.benchmark.arms import DRAFT_ON, FIXED
from minicpm_edge.benchmark.results import Result
from minicpm_edge.benchmark.speed_tables import values_of
from minicpm_edge.benchmark.statistics import estimate
from minicpm_edge.benchmark.tables import Figure, ResultTable, figure, shown

# Tokens a round on the model card of openbmb/MiniCPM5-2B-DSpark: bf16, their prompts, up to 4,096 tokens.
MODEL_CARD = {
    "greedy": {"all": 5.52, "math": 6.05, "code": 6.11, "chat": 4.16},
    "sampled": {"all": 4.05, "math": 4.61, "code": 4.44, "chat": 3.10},
}
_CONFIDENCE_BINS = 5


def _rounds(result: Result, arm: str, sampling: str, kind: str = "all") -> list[dict[str, Any]]:
    samples = result.select(phase="decode", arm=arm, sampling=sampling)
    return [played for sample in samples if kind in ("all", sample.kind) for played in sample.timing.rounds]


def _mean(values: Sequence[float], form: str = ".2f") -> Figure:
    return figure(mean(values) if values else None, form)


def _yield(result: Result) -> ResultTable:
    rows, theirs = [], result.model["minicpm5"]
    for sampling in values_of(result.select(phase="decode"), "sampling"):
        for kind in ["all", *values_of(result.select(phase="decode", sampling=sampling), "kind")]:
            auto, fixed = (_rounds(result, arm, sampling, kind) for arm in (DRAFT_ON, FIXED))
            row = [sampling, kind, _mean([r["accepted"] + 1 for r in auto]), _mean([r["rows"] for r in auto], ".1f")]
            row += [_mean([r["source"] == source for r in auto], ".0%") for source in ("copy", "plain")]
            row.append(_mean([r["accepted"] + 1 for r in fixed]))
            rows.append(row + ([figure(MODEL_CARD[sampling].get(kind))] if theirs else []))
    header = [
        "sampling",
        "kind of prompt",
        "tokens a round",
        "tokens checked a round",
        "rounds copied from the prompt",
        "rounds with no draft",
        "tokens a round, checking all",
    ]
    note = "The model card's figures are OpenBMB's, at bf16 on their own prompts. Compare them only with checking all."
    return ResultTable(
        "What a round of drafting and checking yields",
        header + (["model card (theirs)"] if theirs else []),
        rows,
        (note if theirs else ""),
    )


def _by_position(result: Result) -> ResultTable:
    rows, block = [], 0
    for sampling in values_of(result.select(arm=FIXED), "sampling"):
        if rounds := _rounds(result, FIXED, sampling):
            block = rounds[0]["rows"] - 1
            reached = [[r["accepted"] > at for r in rounds if r["accepted"] >= at] for at in range(block)]
            rows.append([sampling, *(_mean(outcomes, ".0%") for outcomes in reached)])
    header = ["sampling", *(f"token {at + 1}" for at in range(block))]
    return ResultTable(
        "How often each draft token is accepted",
        header,
        rows,
        "Checking all, and given that the earlier tokens were accepted.",
    )


def _calibration(result: Result) -> ResultTable:
    rows = []
    for sampling in values_of(result.select(phase="decode"), "sampling"):
        rated = [pair for played in _rounds(result, DRAFT_ON, sampling) for pair in played["confidences"]]
        for index in range(_CONFIDENCE_BINS):
            if within := [
                pair for pair in rated if min(int(pair[0] * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1) == index
            ]:
                said, right = zip(*within, strict=True)
                span = f"{index / _CONFIDENCE_BINS:.0%} to {(index + 1) / _CONFIDENCE_BINS:.0%}"
                rows.append([sampling, span, _mean(said, ".0%"), _mean(right, ".0%"), figure(len(within), "d")])
    return ResultTable("The draft's confidence", ["sampling", "confidence", "expected", "accepted", "tokens"], rows)


def _pass_costs(result: Result) -> ResultTable:
    timed = result.pass_seconds[1:]  # The first of each shape also compiles it.
    rows = [
        [
            rows,
            shown(estimate([t[rows] for t in timed]), 1, 1000),
            shown(estimate([t[rows] / t["1"] for t in timed]), 2, unit="x"),
        ]
        for rows in (timed[0] if timed else ())
    ]
    return ResultTable("The time to check several tokens in one pass", ["tokens checked", "ms", "over one token"], rows)


def _differences(result: Result) -> ResultTable:
    near_ties = sum(found["near_tie"] for found in result.differences)
    counts = (result.compared - len(result.differences), near_ties, len(result.differences) - near_ties)
    header = ["the same", "part where two tokens nearly tie", "part elsewhere"]
    rows: list[list[str]] = [[figure(count, "d") for count in counts]] if result.compared else []
    return ResultTable("Replies against those with the draft off", header, rows)


def speculation_tables(result: Result) -> list[ResultTable]:
    return [build(result) for build in (_yield, _by_position, _calibration, _pass_costs, _differences)]
