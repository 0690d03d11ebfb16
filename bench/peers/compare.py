"""Us, mlx-dspark and mlx-lm on the same pair, prompts and precision, in alternating order."""

import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import click

from bench.common import (
    SAMPLINGS,
    Timings,
    alternate,
    brief,
    compare_rates,
    load_prompts,
    load_session,
    out_flag,
    overall_rate,
    pair_flags,
    publish,
    sampling_flag,
    warm_up,
)
from bench.peers.process import PEER_VERSION, PeerProcess
from minicpm_edge.benchmark.arms import DRAFT_OFF, DRAFT_ON, MLX_LM, Arm, EngineArm, Task
from minicpm_edge.benchmark.baseline import MlxLmArm
from minicpm_edge.benchmark.tables import Table
from minicpm_edge.checkpoint.inspection import Checkpoint
from minicpm_edge.checkpoint.sources import HubSettings
from minicpm_edge.cli.commands.convert import Display
from minicpm_edge.conversion.draft import convert_draft
from minicpm_edge.conversion.job import Job
from minicpm_edge.conversion.origins import find
from minicpm_edge.models.config import DraftConfig

_CAPS = ("1", "2", "3", "5", "7", "auto")
_FINALISTS, _PILOT_PROMPTS, _PILOT_TOKENS = 2, 6, 64


def unpacked(draft: Checkpoint[DraftConfig], scratch: Path) -> Path:
    """The peer reads only 16-bit drafts, and the demo's is stored packed."""
    if not draft.packing:
        return draft.folder
    job = Job(source=str(draft.folder), out=scratch / "draft", bits=16, display=Display(), hub=HubSettings())
    convert_draft(job, *find(job), [])
    return job.out


def _best_settings(candidates: dict[str, Arm], tasks: list[Task]) -> tuple[dict[str, Arm], Timings]:
    """A short pilot picks the peer's best settings, and those run in full."""
    if len(candidates) <= _FINALISTS:
        return candidates, {}
    sample = tasks[:: max(1, len(tasks) // _PILOT_PROMPTS)]
    pilot = alternate(
        candidates,
        [replace(task, max_tokens=min(task.max_tokens, _PILOT_TOKENS)) for task in sample],
        "Tuning the peer",
    )
    ranked = sorted(pilot, key=lambda name: -overall_rate(pilot[name]))
    return {name: candidates[name] for name in ranked[:_FINALISTS]}, pilot


def _table(name: str, timings: Timings) -> Table:
    rows = [
        [arm, f"{overall_rate(series):.1f}", f"{overall_rate(series) / overall_rate(timings[MLX_LM]):.2f}x"]
        + (["", ""] if arm == DRAFT_ON else compare_rates(timings[DRAFT_ON], series))
        for arm, series in timings.items()
    ]
    header = ["arm", "tokens/s", "over mlx-lm", "our draft on over it", "the same, median by prompt [95%]"]
    return Table(f"Decoding, {name}: {len(timings[MLX_LM])} prompts", header, rows)


@click.command()
@pair_flags
@sampling_flag
@click.option("--cap", "caps", type=click.Choice(_CAPS), multiple=True, default=_CAPS, help="Peer settings to try.")
@click.option("--peer-version", default=PEER_VERSION, show_default=True)
@out_flag
def peers(
    model: str,
    draft: str,
    precision: str | None,
    prompts: Path | None,
    every: int,
    max_tokens: int,
    samplings: tuple[str, ...],
    caps: tuple[str, ...],
    peer_version: str,
    out: Path | None,
) -> None:
    """Compare decoding speed with mlx-dspark, at its best setting, and with mlx-lm."""
    with load_session(model, draft, precision) as session, tempfile.TemporaryDirectory() as scratch:
        pair, precision = session.pair, session.peer_precision
        assert pair.draft
        baseline = MlxLmArm(pair.target, precision, session.prompter.end_ids)
        ours: dict[str, Arm] = {
            DRAFT_ON: EngineArm(session, "auto"),
            DRAFT_OFF: EngineArm(session, "off"),
            MLX_LM: baseline,
        }
        tables, samples = [], {}
        with closing(
            PeerProcess(peer_version, pair.target.folder, unpacked(pair.draft, Path(scratch)), precision)
        ) as peer:
            candidates = {f"mlx-dspark {peer_version}, cap {cap}": peer.arm(cap) for cap in caps}
            for name in samplings:
                tasks = [
                    Task(ids, max_tokens, SAMPLINGS[name], seed)
                    for seed, ids in enumerate(load_prompts(session, prompts, every))
                ]
                warm_up(ours | candidates, session, SAMPLINGS[name])
                finalists, pilot = _best_settings(candidates, tasks)
                timings = alternate(ours | finalists, tasks, name)
                tables.append(_table(name, timings))
                samples[name] = {"pilot": brief(pilot), "run": brief(timings)}
    publish("peers", tables, out, samples)
