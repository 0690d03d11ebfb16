"""python -m bench.soak: memory under many mixed requests, and under long prompts, on a narrow model."""

import random
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import mlx.core as mx

from bench.common import out_flag, publish
from bench.synthetic import draft_values, narrow_values, write_model
from minicpm_edge import Chat, Engine, Error, Options, Text
from minicpm_edge.api.engine import open_session
from minicpm_edge.cli.console import run_command
from minicpm_edge.measure.benchmark.footprint import peak_resident_bytes
from minicpm_edge.measure.benchmark.tables import Table
from minicpm_edge.runtime.batcher import Batcher
from minicpm_edge.runtime.session import Session
from minicpm_edge.runtime.threads import MLX_THREAD

_THREADS, _BATCHES, _BATCH = 16, 4, 10
_BUDGET = 8_000_000


def _memory(session: Session) -> tuple[int, int]:
    """The bytes in warm contexts, and all else that MLX holds."""

    def look(batcher: Batcher) -> tuple[int, int]:
        cached = batcher.resident.pool.nbytes
        return cached, mx.get_active_memory() + mx.get_cache_memory() - cached

    return session.inside(look)


def _user(engine: Engine, seed: int) -> Counter[str]:
    pick, endings = random.Random(seed), Counter[str]()
    chats = [engine.chat(system="Shared. " * 10) for _ in range(3)]
    for number in range(_BATCH):
        cancel, text = (seed * _BATCH + number) % 3 == 0, "word " * pick.randint(1, 60)
        options = Options(
            max_tokens=1000 if cancel else pick.randint(1, 40),
            temperature=pick.choice([0, 1]),
            top_p=0.9,
            schedule=pick.choice(["auto", "fixed", "off"]),
            acceptance=pick.choice(["coupled", "rejection"]),
        )
        asked: Engine | Chat = pick.choice(chats) if pick.random() < 0.75 else engine
        with asked.stream(text, **options) as stream:
            for event in stream:
                if cancel and (isinstance(event, Text) or number % 2):
                    stream.cancel()
        assert stream.reply
        endings[stream.reply.finish_reason] += 1
    return endings


def _mixed_requests(target: Path, draft: Path) -> Table:
    rows, endings = [], Counter[str]()
    with (
        open_session({"model": target, "draft": draft, "cache_bytes": _BUDGET, "max_context": 2048}) as session,
        ThreadPoolExecutor(_THREADS) as threads,
    ):
        weights = _memory(session)[1]
        for batch in range(_BATCHES):
            seeds = range(batch * _THREADS, (batch + 1) * _THREADS)
            endings = sum(threads.map(lambda seed: _user(Engine(session), seed), seeds), endings)
            cached, rest = _memory(session)
            if cached + rest - weights > _BUDGET * 1.01:
                raise Error(f"MLX holds {cached + rest - weights:,} bytes beyond the weights, past the budget.")
            sizes = (cached, rest - weights, peak_resident_bytes())
            rows.append([str(endings.total()), str(endings["cancelled"]), *(f"{size / 1e6:.2f}" for size in sizes)])
    header = ["requests", "cancelled", "cached, MB", "other MLX memory beyond the weights, MB", "peak resident, MB"]
    return Table(f"Mixed requests from {_THREADS} threads, with a cache budget of {_BUDGET / 1e6:g} MB", header, rows)


def _long_prompts(target: Path, draft: Path) -> Table:
    rows = []
    for length in (2000, 5000, 10_000, 20_000):
        with open_session({"model": target, "draft": draft}) as session:
            MLX_THREAD.call(mx.reset_peak_memory)
            Engine(session).generate(random.Random(0).choices(range(20, 260), k=length), max_tokens=1)
            cached, rest = _memory(session)
            scratch = MLX_THREAD.call(mx.get_peak_memory) - cached - rest
            rows.append([f"{length:,}", f"{cached / 1e6:.1f}", f"{scratch / 1e6:.1f}"])
    return Table("Prefill", ["prompt tokens", "caches, MB", "peak beyond weights and caches, MB"], rows)


@click.command()
@out_flag
def main(out: Path | None) -> None:
    """Any request that fails ends the run with its error."""
    with tempfile.TemporaryDirectory() as scratch:
        config = narrow_values(eos_token_id=None)
        pair = write_model(Path(scratch, "target"), config), write_model(Path(scratch, "draft"), draft_values(config))
        publish("soak", [_mixed_requests(*pair), _long_prompts(*pair)], out)


if __name__ == "__main__":
    run_command(main, "python -m bench.soak")
