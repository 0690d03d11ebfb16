"""python -m bench.record OUT: what the draft guesses at every position of real replies, for `bench.replay`."""

import json
from pathlib import Path
from typing import Any

import click

from bench.common import SAMPLINGS, load_prompts, load_session, pair_flags
from bench.probing import draft_lattice
from minicpm_edge.api.engine import Engine
from minicpm_edge.cli.console import progress_bar, run_command
from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.drafting.tree import grow_tree
from minicpm_edge.decoding.passes import read_alone
from minicpm_edge.decoding.planning.guesses import Guesses
from minicpm_edge.decoding.planning.tuning import Tuning
from minicpm_edge.decoding.sampling.sampler import Sampler
from minicpm_edge.kernels.mlx_ops.kernels import on_gpu
from minicpm_edge.options import Sampling
from minicpm_edge.runtime.batcher import Batcher
from minicpm_edge.runtime.session import Session
from minicpm_edge.runtime.threads import MLX_THREAD
from minicpm_edge.saving import write_atomically

FORMAT, VERSION = "minicpm-edge-recording", 1


def _plain(guesses: Guesses) -> dict[str, Any]:
    return {"tokens": guesses.tokens, "parents": guesses.parents, "evidence": guesses.evidence[:, :5].round(3).tolist()}


def record_reply(
    session: Session, prompt: list[int], sampling: Sampling, seed: int, max_tokens: int, tuning: Tuning
) -> dict[str, Any]:
    """Under coupled sampling no draft changes the text, so every position can be drafted from afterwards."""
    tokens = Engine(session).generate(prompt, max_tokens=max_tokens, seed=seed, **vars(sampling)).tokens

    def draft_everywhere(batcher: Batcher) -> list[dict[str, Any]]:
        context = Context(batcher.resident.target, batcher.resident.draft)
        read_alone(context, prompt + tokens)
        target = batcher.resident.target
        sampler, positions = Sampler(target.kernels, sampling, seed, target.config.vocab_size), []
        # Backwards, since a draft's block writes over the rows that follow it.
        for index in reversed(range(len(tokens) - 1)):
            context.rewind(len(prompt) + index)
            lattice = draft_lattice(context, tokens[index], sampler, tuning).read(0)
            positions.append(
                {"tree": _plain(grow_tree(lattice, tuning.branches)), "chain": _plain(grow_tree(lattice, 1))}
            )
        return positions[::-1]

    return {"prompt": prompt, "tokens": tokens, "positions": session.inside(draft_everywhere)}


@click.command()
@click.argument("out", type=click.Path(path_type=Path))
@pair_flags
def main(
    out: Path, model: str, draft: str, precision: str | None, prompts: Path | None, every: int, max_tokens: int
) -> None:
    """Record greedy and sampled replies into the file OUT."""
    # The replay plays a Mac, which grows trees. Our CPU kernels give only chains.
    precision = precision or (None if MLX_THREAD.call(on_gpu) else "float32")
    with load_session(model, draft, precision) as session, progress_bar() as bar:
        numbered = list(enumerate(load_prompts(session, prompts, every)))
        replies = {
            name: [
                record_reply(session, prompt, sampling, seed, max_tokens, Tuning())
                for seed, prompt in bar.track(numbered, description=name)
            ]
            for name, sampling in SAMPLINGS.items()
        }
    write_atomically(out, json.dumps({"format": FORMAT, "version": VERSION, "replies": replies}), mode=0o644)


if __name__ == "__main__":
    run_command(main, "python -m bench.record")
