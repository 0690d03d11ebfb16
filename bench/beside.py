"""How a short question and a long prompt slow each other down."""

import time
from pathlib import Path
from statistics import median

import click

from bench.common import load_prompts, load_session, out_flag, pair_flags, publish
from minicpm_edge import Engine
from minicpm_edge.benchmark.arms import empty_caches
from minicpm_edge.benchmark.statistics import estimate
from minicpm_edge.benchmark.tables import ResultTable
from minicpm_edge.benchmark.workloads import filler

_LONG = 2000


@click.command()
@pair_flags
@out_flag
def beside(
    model: str, draft: str, precision: str | None, prompts: Path | None, every: int, max_tokens: int, out: Path | None
) -> None:
    """Ask each question alone, and then while a prompt of 2,000 tokens is being read."""
    with load_session(model, draft, precision) as session:
        engine, long = Engine(session), session.tokenize(filler(2 * _LONG))[:_LONG]

        def answer(question: list[int]) -> float:
            began = time.perf_counter()
            engine.generate(question, max_tokens=max_tokens, temperature=0)
            return time.perf_counter() - began

        questions, short, reading = load_prompts(session, prompts, every), [], []
        answer(questions[0])
        for number, question in enumerate(questions):
            empty_caches(session)
            alone, long_alone = answer(question), engine.generate(long, max_tokens=1).stats.first_token_seconds
            empty_caches(session)
            with engine.stream(long, max_tokens=1) as stream:
                time.sleep(long_alone * (0.1 + 0.3 * number / len(questions)))  # Each arrives at another moment.
                short.append((alone, answer(question)))
                reading.append((long_alone, stream.wait().stats.first_token_seconds))
    rows = []
    for what, pairs in (("the short answer", short), ("the long prompt", reading)):
        ratios = [both / alone for alone, both in pairs]
        middle = estimate(ratios)
        assert middle
        rows.append(
            [what, f"{median(alone for alone, _ in pairs):.2f}", middle.show(2, unit="x"), f"{max(ratios):.2f}x"]
        )
    header = ["what", "alone, s", "beside the other, over alone", "at worst"]
    publish("beside", [ResultTable("A short question beside a long prompt", header, rows)], out)
