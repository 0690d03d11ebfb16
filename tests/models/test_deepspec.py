"""Against the numbers of DeepSpec's evaluator."""

import json
import sys

import mlx.core as mx
import numpy as np
import pytest

from bench.sequences import decoding_from
from minicpm_edge import Engine
from minicpm_edge.benchmark.probes import read_alone, run_alone
from minicpm_edge.checkpoint.pair import fetch_pair
from minicpm_edge.checkpoint.sources import HubSettings
from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.drafting import lattice
from minicpm_edge.decoding.drafting.chain import start_chains
from minicpm_edge.decoding.sampling.sampler import Sampler
from minicpm_edge.kernels.choice import choose_kernels
from minicpm_edge.kernels.mlx_ops.kernels import MlxKernels, on_gpu
from minicpm_edge.options import Sampling
from tests.pairs import DATA, FLOAT32_TOLERANCE, SHARED, needs_shared, run_draft

TINY = DATA / "tiny"


def tiny_context(kernels=None):
    pair = fetch_pair(TINY / "target", TINY / "draft", None, HubSettings(), print)
    return Context(*pair.build(kernels or MlxKernels(as_float32=True), draft_bits=16))


# Our CPU kernels keep float32 arithmetic for dense weights.
EXACT = pytest.mark.parametrize("precision", ["float32"] + ([] if on_gpu() or sys.platform != "linux" else ["native"]))


@EXACT
def test_every_intermediate_value_of_the_tiny_pair(precision, monkeypatch):
    monkeypatch.setattr(lattice, "draft_confidence", lambda odds, head: head)
    monkeypatch.setattr(lattice, "_LEAST_SURVIVAL", 0)
    kernels = choose_kernels(precision, False, print, lambda job: job())
    expected, context = mx.load(str(TINY / "expected.safetensors")), tiny_context(kernels)

    def check(name, found):
        np.testing.assert_allclose(
            np.array(found), np.array(expected[name]), atol=FLOAT32_TOLERANCE, rtol=0, err_msg=name
        )

    run = run_alone(context, expected["prompt"].tolist())
    check("prompt_logits", run.logits)
    kept, sampler = expected["prompt"].tolist(), Sampler(context.target.kernels, Sampling(), 0, 128)
    for number, anchor in enumerate(expected["tokens"].tolist()):
        name = f"round{number}"
        if f"{name}.block" not in expected:
            break
        assert mx.argmax(run.logits[len(kept) - 1]).item() == anchor
        check(f"{name}.taps", run.aux_states[: len(kept)])
        context.keep(run, kept)
        hidden = run_draft([context], [anchor], [None])
        check(f"{name}.draft_hidden", hidden)
        check(f"{name}.base_logits", context.draft.heads.lm_head(hidden))
        sequences = [decoding_from(context, anchor, sampler)]
        (chain,) = start_chains(context.draft, hidden, sequences)
        check(f"{name}.draft_logits", chain.logits)
        check(f"{name}.confidence_logits", chain.confidence)
        check(f"{name}.block", [anchor, *chain.read().tokens])
        # With every token a candidate, the lattice's best path is the reference's chain.
        best = lattice.read_lattice(lattice.start_lattices(context.draft, hidden, sequences), 0, None)
        check(f"{name}.block", [anchor, *best.tokens])
        check(f"{name}.confidence_logits", best.confidences)
        run, kept = run_alone(context, [anchor, *best.tokens]), [anchor]
        check(f"{name}.target_logits", run.logits)
    assert number >= 3


def test_the_drafts_window_hides_only_older_rows():
    context = tiny_context()
    read_alone(context, list(range(5, 45)))
    whole, windowed = run_draft([context], [3], [None]), run_draft([context], [3], [10])
    assert mx.allclose(whole, run_draft([context], [3], [40]))
    assert not mx.allclose(whole, windowed, atol=1e-3)
    for values in context.caches[1].buffers[1::2]:
        values[:, :, :30] = 99
    assert mx.allclose(windowed, run_draft([context], [3], [10]))


@needs_shared
@pytest.mark.slow
@EXACT
def test_the_stand_in_pair_writes_the_references_tokens_in_its_rounds(demo, precision):
    lines = (SHARED / "standin" / "reference.jsonl").read_text().splitlines()
    records = [json.loads(line) for line in lines]
    with Engine.load("demo", draft=SHARED / "standin" / "draft", precision=precision, draft_bits=16) as engine:
        replies = [engine.generate(record["prompt"], schedule="fixed", max_tokens=128) for record in records]
    wrong = [
        record["prompt"] for record, reply in zip(records, replies, strict=True) if reply.tokens != record["tokens"]
    ]
    rounds, expected = sum(reply.stats.rounds for reply in replies), sum(len(record["rounds"]) for record in records)
    print(f"{len(records) - len(wrong)} of {len(records)} replies equal, in {rounds} rounds against {expected}")
    assert len(wrong) <= 1
    assert rounds == pytest.approx(expected, rel=0.01)
