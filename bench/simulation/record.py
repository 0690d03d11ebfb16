"""What the draft proposes at every position of real replies, for the replay."""

import json
from pathlib import Path
from typing import Any

import click

from bench.common import SAMPLINGS, load_prompts, load_session, pair_flags
from bench.sequences import decoding_from
from minicpm_edge.api.engine import Engine
from minicpm_edge.benchmark.probes import read_alone
from minicpm_edge.cli.console import progress_bar
from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.drafting.draft import start_draft
from minicpm_edge.decoding.sampling.sampler import Sampler
from minicpm_edge.files.saving import write_atomically
from minicpm_edge.options import Sampling
from minicpm_edge.runtime.scheduler import Scheduler
from minicpm_edge.runtime.session import LocalSession

FORMAT, VERSION = "minicpm-edge-recording", 2


def _record_reply(session: LocalSession, prompt: list[int], sampling: Sampling, seed: int, most: int) -> dict[str, Any]:
    """Under coupled sampling no draft changes the text, so every position can be drafted from afterwards."""
    tokens = Engine(session).generate(prompt, max_tokens=most, seed=seed, **vars(sampling)).tokens

    def draft_everywhere(scheduler: Scheduler) -> list[Any]:
        target, proposals = scheduler.models.target, []
        context, sampler = (
            Context(target, scheduler.models.draft),
            Sampler(target.kernels, sampling, seed, target.config.vocab_size),
        )
        read_alone(context, prompt + tokens)
        # Backwards, since a draft's block writes over the rows that follow it.
        for index in reversed(range(len(tokens) - 1)):
            context.rewind(len(prompt) + index)
            (read,) = start_draft([decoding_from(context, tokens[index], sampler)]).values()
            proposal = read()
            proposals.append([proposal.tokens, [round(own, 3) for own in proposal.confidences]])
        return proposals[::-1]

    return {"prompt": prompt, "tokens": tokens, "proposals": session.inside(draft_everywhere)}


@click.command()
@click.argument("out", type=click.Path(path_type=Path))
@pair_flags
def record(
    out: Path, model: str, draft: str, precision: str | None, prompts: Path | None, every: int, max_tokens: int
) -> None:
    """Record greedy and sampled replies into the file OUT."""
    with load_session(model, draft, precision) as session, progress_bar() as bar:
        numbered = list(enumerate(load_prompts(session, prompts, every)))
        replies = {
            name: [
                _record_reply(session, prompt, sampling, seed, max_tokens)
                for seed, prompt in bar.track(numbered, description=name)
            ]
            for name, sampling in SAMPLINGS.items()
        }
    write_atomically(out, json.dumps({"format": FORMAT, "version": VERSION, "replies": replies}), mode=0o644)
