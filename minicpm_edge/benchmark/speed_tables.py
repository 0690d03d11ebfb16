"""A benchmark's samples as tables of speed. Each figure is a median, with its 95% interval in brackets."""

from collections.abc import Callable, Iterable
from itertools import product

from minicpm_edge.benchmark.arms import (
    DRAFT_OFF,
    DRAFT_ON,
    FREE,
    LLAMA_CPP,
    LLAMA_CPP_DRAFT,
    MLX_LM,
    WIRED,
    ReplyTiming,
)
from minicpm_edge.benchmark.results import Result, Sample
from minicpm_edge.benchmark.statistics import Estimate, estimate, percentile
from minicpm_edge.benchmark.tables import Figure, ResultTable, figure, gigabytes, shown

ARMS = (DRAFT_ON, DRAFT_OFF, MLX_LM)
_OTHER_ARMS = (WIRED, LLAMA_CPP, LLAMA_CPP_DRAFT)
_SUSTAINED_PERIODS = 6


def median_of(samples: Iterable[Sample], measure: Callable[[ReplyTiming], float | None]) -> Estimate | None:
    return estimate([value for sample in samples if (value := measure(sample.timing)) is not None])


def decode_rate(samples: Iterable[Sample]) -> Estimate | None:
    return median_of(samples, lambda timing: timing.tokens_per_second)


def cold_first_token(timing: ReplyTiming) -> float | None:
    return None if timing.cached_tokens else timing.first_token_seconds


def cold_prefill(timing: ReplyTiming) -> float | None:
    return None if timing.cached_tokens else timing.prompt_tokens / timing.first_token_seconds


def speedup(ours: Iterable[Sample], theirs: Iterable[Sample]) -> Estimate | None:
    """Ratios within a trial, so that the machine's drift cancels."""
    rates = {sample.trial: sample.timing.tokens_per_second for sample in theirs}
    pairs = [(sample.timing.tokens_per_second, rates.get(sample.trial)) for sample in ours]
    return estimate([a / b for a, b in pairs if a and b])


def inter_token_latency(samples: Iterable[Sample], rank: int, beyond: int = 10) -> Figure:
    """A percentile in milliseconds, if at least `beyond` gaps lie beyond it."""
    seconds = percentile([gap for sample in samples for gap in sample.timing.waits], rank, beyond)
    return figure(seconds and seconds * 1000, ".1f")


def values_of(samples: Iterable[Sample], name: str) -> list[str]:
    return list(dict.fromkeys(getattr(sample, name) for sample in samples))


def _decoding(result: Result) -> ResultTable:
    rows = []
    for sampling in values_of(result.select(phase="decode"), "sampling"):
        kinds = values_of(result.select(phase="decode", sampling=sampling), "kind")
        for kind in ["all", *kinds] if len(kinds) > 1 else ["all"]:
            wanted = {"phase": "decode", "sampling": sampling} | ({} if kind == "all" else {"kind": kind})
            ours, *others = (result.select(arm=arm, **wanted) for arm in ARMS)
            rates = [shown(decode_rate(samples)) for samples in (ours, *others)]
            rows.append([sampling, kind, *rates, *(shown(speedup(ours, theirs), 2, unit="x") for theirs in others)])
    header = ["sampling", "kind of prompt", *ARMS, "draft's gain", "gain over mlx-lm"]
    return ResultTable(
        "Decoding by kind of prompt, tokens a second", header, rows, "Medians, with 95% intervals from six samples up."
    )


def _latency(result: Result) -> ResultTable:
    rows = []
    for arm in ARMS:
        if samples := result.select(phase="decode", arm=arm):
            warm = median_of(
                result.select(phase="warm", arm=arm), lambda t: t.first_token_seconds if t.cached_tokens else None
            )
            first = [shown(found, 0, 1000) for found in (median_of(samples, cold_first_token), warm)]
            rows.append([arm, *first, *(inter_token_latency(samples, rank) for rank in (50, 95, 99))])
    header = ["engine", "first token", "first token of a later turn", "ITL p50", "ITL p95", "ITL p99"]
    return ResultTable("Latency, ms", header, rows, "A percentile is shown only if ten samples lie beyond it.")


def _others(result: Result) -> ResultTable:
    rows = []
    for arm, sampling in product(_OTHER_ARMS, values_of(result.select(phase="decode"), "sampling")):
        ours, theirs = (result.select(phase="decode", sampling=sampling, arm=name) for name in (DRAFT_ON, arm))
        rows += (
            [[arm, sampling, shown(decode_rate(theirs)), shown(speedup(theirs, ours), 2, unit="x")]] if theirs else []
        )
    return ResultTable(
        "Other engines and settings", ["engine", "sampling", "decode tokens/s", "over ours with the draft"], rows
    )


def _depths(result: Result) -> ResultTable:
    rows = []
    for depth, arm in product(values_of(result.select(phase="depth"), "kind"), (*ARMS, *_OTHER_ARMS)):
        if samples := result.select(phase="depth", kind=depth, arm=arm):
            prefill = median_of(samples, cold_prefill)
            stored = result.select(phase="disk", kind=depth, arm=arm)
            warm = median_of(stored, lambda t: t.first_token_seconds if t.cached_tokens else None)
            first = [shown(found, 0, 1000) for found in (median_of(samples, cold_first_token), warm)]
            rows.append([depth, arm, shown(prefill, 0), shown(decode_rate(samples)), *first])
    header = [
        "prompt tokens",
        "engine",
        "prefill tokens/s",
        "decode tokens/s",
        "first token, ms",
        "from the disk cache, ms",
    ]
    return ResultTable("Each engine by prompt length", header, rows)


def _extraction(result: Result) -> ResultTable:
    on, off, free = (result.select(phase="extraction", arm=arm) for arm in (DRAFT_ON, DRAFT_OFF, FREE))
    parsed = sum(sample.timing.parsed is not None for sample in on)
    row: list[str] = [
        figure(parsed, text=f"{parsed} of {len(on)}"),
        *(shown(decode_rate(samples)) for samples in (on, off, free)),
    ]
    row += [shown(speedup(*pair), 2, unit="x") for pair in ((on, off), (off, free))]
    header = ["replies that finished", DRAFT_ON, DRAFT_OFF, FREE, "draft's gain", "with a schema over without"]
    return ResultTable("JSON that fits a schema, tokens a second", header, ([row] if on else []))


def _together(result: Result) -> ResultTable:
    rows = []
    rates = {(b["trial"], b["arm"]): sum(b["tokens"]) / b["seconds"] for b in result.batches}
    for requests, arm in product(sorted({len(batch["tokens"]) for batch in result.batches}), ARMS):
        if batches := [b for b in result.batches if (len(b["tokens"]), b["arm"]) == (requests, arm)]:
            each = [
                own for b in batches for own in zip(b["tokens"], b["first_token_at"], b["last_token_at"], strict=True)
            ]
            figures = (
                shown(estimate([rates[b["trial"], arm] for b in batches])),
                shown(estimate([(count - 1) / (last - first) for count, first, last in each if last > first])),
                shown(estimate([first for _, first, _ in each]), 0, 1000),
            )
            ratios = [rates[b["trial"], arm] / theirs for b in batches if (theirs := rates.get((b["trial"], MLX_LM)))]
            rows.append([str(requests), arm, *figures, shown(estimate(ratios), 2, unit="x")])
    header = ["requests", "engine", "tokens/s in all", "tokens/s for each", "first token, ms", "gain over mlx-lm"]
    return ResultTable("Several requests at once", header, rows, "Greedy, from the first request to the last token.")


def _threads(result: Result) -> ResultTable:
    rows = [
        [threads, *(shown(estimate([int(width) / trial[width] for trial in trials])) for width in trials[0])]
        for threads, trials in result.by_threads.items()
    ]
    header = ["threads", "a plain step", "a pass of 8 rows", "a pass of 64 rows"]
    note = "To use another number of threads, set MINICPM_EDGE_THREADS."
    return ResultTable("By the number of threads, tokens a second", header, rows, note)


def _footprints(result: Result) -> ResultTable:
    rows = [
        [
            arm,
            figure(used["load_seconds"]),
            gigabytes(used["peak_mlx_bytes"]),
            gigabytes(used["peak_resident_bytes"]),
        ]
        for arm, used in result.footprints.items()
    ]
    note = "One process each, without imports, or mlx-lm's tokenizer. On a Mac, its peak is phys_footprint."
    return ResultTable(
        "Load time and memory", ["engine", "load, s", "peak in MLX, GB", "peak of the process, GB"], rows, note
    )


def _sustained(result: Result) -> ResultTable:
    samples, rows = result.select(phase="sustained"), []
    period = 60 * result.settings["sustained_minutes"] / _SUSTAINED_PERIODS
    for index in range(_SUSTAINED_PERIODS):
        within = [
            s for s in samples if min((s.at_seconds - samples[0].at_seconds) // period, _SUSTAINED_PERIODS - 1) == index
        ]
        if within:
            rates = [shown(decode_rate(s for s in within if s.arm == arm)) for arm in ARMS[:2]]
            rows.append([f"{index * period / 60:.2f}", *rates])
    return ResultTable("Sustained, tokens a second", ["from minute", *ARMS[:2]], rows)


def speed_tables(result: Result) -> list[ResultTable]:
    return [build(result) for build in (_others, _together, _threads, _sustained)]


def detailed_tables(result: Result) -> list[ResultTable]:
    return [build(result) for build in (_decoding, _depths, _latency, _extraction, _footprints)]
