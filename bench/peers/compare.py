"""Us, mlx-dspark, mlx-vlm and mlx-lm on the same pair, prompts and precision, in alternating order."""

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
from bench.peers.process import PEER_VERSION, VLM_VERSION, PeerProcess, peer_python
from minicpm_edge.benchmark.arms import DRAFT_OFF, DRAFT_ON, MLX_LM, Arm, EngineArm, Task
from minicpm_edge.benchmark.baseline import MlxLmArm
from minicpm_edge.benchmark.machine import peer_precision
from minicpm_edge.benchmark.tables import ResultTable
from minicpm_edge.checkpoint.inspection import Checkpoint
from minicpm_edge.checkpoint.sources import HubSettings
from minicpm_edge.cli.console import LoadDisplay
from minicpm_edge.conversion.draft import convert_draft
from minicpm_edge.conversion.job import ConversionJob
from minicpm_edge.conversion.origins import find
from minicpm_edge.models.config import DraftConfig

_CAPS = ("1", "2", "3", "5", "7", "auto")
_FINALISTS, _PILOT_PROMPTS, _PILOT_TOKENS = 2, 6, 64


def unpacked(draft: Checkpoint[DraftConfig], scratch: Path) -> Path:
    """The peers read only 16-bit drafts, and the demo's is stored packed."""
    if not draft.packing:
        return draft.folder
    job = ConversionJob(
        source=str(draft.folder), out=scratch / "draft", bits=16, display=LoadDisplay(), hub=HubSettings()
    )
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


def _table(name: str, timings: Timings) -> ResultTable:
    rows = [
        [arm, f"{overall_rate(series):.1f}", f"{overall_rate(series) / overall_rate(timings[MLX_LM]):.2f}x"]
        + (["", ""] if arm == DRAFT_ON else compare_rates(timings[DRAFT_ON], series))
        for arm, series in timings.items()
    ]
    header = ["arm", "tokens/s", "over mlx-lm", "our draft on over it", "the same, median by prompt [95%]"]
    return ResultTable(f"Decoding, {name}: {len(timings[MLX_LM])} prompts", header, rows)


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
    """Compare decoding speed with mlx-dspark and mlx-vlm, each at its best setting, and with mlx-lm."""
    with load_session(model, draft, precision) as session, tempfile.TemporaryDirectory() as scratch:
        pair, precision = session.pair, peer_precision(session)
        assert pair.draft
        baseline = MlxLmArm(pair.target, precision, session.prompter.end_ids)
        ours: dict[str, Arm] = {
            DRAFT_ON: EngineArm(session, "auto"),
            DRAFT_OFF: EngineArm(session, "off"),
            MLX_LM: baseline,
        }
        tables, samples = [], {}
        python, draft_folder = peer_python(peer_version), unpacked(pair.draft, Path(scratch))
        for peer, version, own_samplings in (
            ("mlx-dspark", peer_version, samplings),
            ("mlx-vlm", VLM_VERSION, ["greedy"]),
        ):
            # One at a time, so that there are never more than three copies of the weights.
            with closing(PeerProcess(python, peer, pair.target.folder, draft_folder, precision)) as process:
                candidates = {
                    f"{peer} {version}, cap {cap}": process.arm(cap, session.prompter.end_ids) for cap in caps
                }
                for name in filter(own_samplings.__contains__, samplings):
                    numbered = enumerate(load_prompts(session, prompts, every))
                    tasks = [Task(ids, max_tokens, SAMPLINGS[name], seed) for seed, ids in numbered]
                    warm_up(ours | candidates, session, SAMPLINGS[name])
                    finalists, pilot = _best_settings(candidates, tasks)
                    timings = alternate(ours | finalists, tasks, label := f"{name}, against {peer}")
                    tables.append(_table(label, timings))
                    samples[label] = {"pilot": brief(pilot), "run": brief(timings)}
    publish("peers", tables, out, samples)
