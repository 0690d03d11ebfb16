"""What one round asks of the hardware at MiniCPM5's real shapes, for us and mlx-dspark."""

import json
import subprocess
import tempfile
from collections.abc import Callable
from itertools import product
from pathlib import Path

import click

from bench.common import SAMPLINGS, out_flag, publish
from bench.graph import FakeDevice, RoundCount, RoundRunner
from bench.peers.process import PEER_VERSION, ROOT, peer_python
from bench.sequences import decoding_from
from bench.simulation.policies import FixedLength
from bench.synthetic import draft_values, target_values, write_hollow_model
from minicpm_edge import Error
from minicpm_edge.benchmark.probes import read_alone
from minicpm_edge.benchmark.tables import ResultTable
from minicpm_edge.checkpoint.pair import Pair, fetch_pair
from minicpm_edge.checkpoint.sources import HubSettings
from minicpm_edge.cli.console import progress_bar
from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.loop import Loop
from minicpm_edge.decoding.sampling.sampler import Sampler
from minicpm_edge.kernels.mlx_ops.kernels import MlxKernels
from minicpm_edge.options import Sampling

# Even the short context is long enough for Metal's split kernel, as nearly all rounds are.
_SHORT, _LONG = 160, 16_000
_TARGETS = {"bf16": None, "8-bit": 8, "4-bit": 4}
_KINDS = ("plain", "auto", "fixed")


def count_ours(
    pair: Pair, sampling: Sampling, kind: str, requests: int = 1, context_length: int = _SHORT
) -> RoundCount:
    def load() -> RoundRunner:
        target, draft = pair.build(MlxKernels(), draft_bits=4)

        def run(after_round: Callable[[], None]) -> None:
            # The real planner follows timings, and here there are none.
            loop, running = Loop(FixedLength(0 if kind == "plain" else 7)), []
            for seed in range(requests):
                context = Context(target, None if kind == "plain" else draft)
                read_alone(context, list(range(20 + seed, 20 + seed + context_length)))
                sampler = Sampler(target.kernels, sampling, seed, target.config.vocab_size)
                running.append(decoding_from(context, seed, sampler, "auto" if kind == "auto" else "fixed"))
            while not any(sequence.error for sequence in running):
                loop.step(running)
                after_round()
            raise Error(f"A round failed: {[sequence.error for sequence in running]}")

        return run

    script = FakeDevice()
    with script.installed():
        return script.count_round(load, pair.target.config.vocab_size)


def count_peer(python: Path, pair: Pair, sampling: Sampling, context_length: int = _SHORT) -> RoundCount:
    assert pair.draft
    prompt = list(range(20, 20 + context_length))
    task = {"prompt": prompt, "max_tokens": 10_000, "sampling": vars(sampling), "seed": 0, "cap": 7, "copies": False}
    request = json.dumps(task | {"vocab_size": pair.target.config.vocab_size})
    command = [str(python), "-m", "bench.peers.audit_side", str(pair.target.folder), str(pair.draft.folder), request]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Error(f"mlx-dspark could not be audited. Try --peer-version {PEER_VERSION}.\n{done.stderr[-2000:]}")
    return RoundCount(**json.loads(done.stdout))


def hollow_pair(folder: Path, bits: int | None) -> Pair:
    packing = {"quantization": {"group_size": 64, "bits": bits}} if bits else {}
    target = write_hollow_model(folder / f"target-{bits}", target_values(**packing))
    draft = write_hollow_model(folder / "draft", draft_values(target_values()))
    return fetch_pair(target, draft, None, HubSettings(), lambda step: None)


def _rows(label: list[str], counts: dict[str, RoundCount]) -> list[list[str]]:
    own_pass = counts["plain"].weight_bytes
    peers = list(counts.values())[-1].weight_bytes - own_pass
    return [
        [
            *label,
            name,
            f"{count.weight_bytes / 1e6:,.0f}",
            f"{(count.weight_bytes - own_pass) / peers:.2f}x",
            f"{count.cache_bytes / 1e6:,.0f}",
            f"{count.written_bytes / 1e6:,.0f}",
            f"{count.nodes:,.0f}",
            f"{count.waits:g}",
            f"{count.vocabulary_sorts:g}",
            f"{count.python_seconds * 1000:.2f}",
        ]
        for name, count in counts.items()
    ]


@click.command()
@click.option("--peer-version", default=PEER_VERSION, show_default=True)
@out_flag
def audit(peer_version: str, out: Path | None) -> None:
    """Count a round of eight rows. No weights are needed."""
    python, rows = peer_python(peer_version), []
    with tempfile.TemporaryDirectory() as scratch, progress_bar() as bar:
        for target, bits in bar.track(_TARGETS.items(), description="Counting"):
            pair = hollow_pair(Path(scratch), bits)
            for name, sampling in SAMPLINGS.items():
                counts = {kind: count_ours(pair, sampling, kind) for kind in _KINDS}
                for requests, kind in product((4, 8), ("plain", "auto")) if bits == 4 else ():
                    counts[f"{kind}, {requests} requests"] = count_ours(pair, sampling, kind, requests)
                counts[f"mlx-dspark {peer_version}"] = count_peer(python, pair, sampling)
                rows += _rows([target, name], counts)
            if bits == 8:
                counts = {kind: count_ours(pair, Sampling(), kind, context_length=_LONG) for kind in _KINDS}
                counts[f"mlx-dspark {peer_version}"] = count_peer(python, pair, Sampling(), _LONG)
                rows += _rows([target, f"greedy, after {_LONG:,} tokens"], counts)
    header = [
        "target",
        "sampling",
        "round",
        "weight MB",
        "beyond the target's pass, over the peer's",
        "cache MB read",
        "MB written",
        "nodes",
        "waits",
        "rows sorted",
        "Python ms",
    ]
    publish("audit", [ResultTable("Counted: one round at MiniCPM5's shapes", header, rows)], out)
