"""What all our rounding to 8 bits costs a real model, whose activations, keys and queries have outliers."""

import json

import mlx.core as mx
import numpy as np
import pytest
from scipy.special import log_softmax

from minicpm_edge.benchmark.probes import run_alone
from minicpm_edge.checkpoint.pair import fetch_pair
from minicpm_edge.checkpoint.sources import HubSettings
from minicpm_edge.checkpoint.weights import Weights
from minicpm_edge.decoding.context import Context
from minicpm_edge.models.target import Target
from tests.pairs import ROOT, SHARED, needs_shared

TOKENS, CHUNK = 8000, 250


def articles(language):
    """From Wikipedia, by way of XQuAD."""
    return "\n\n".join(json.loads((SHARED / "questions" / f"{language}.json").read_text())["files"].values())


TEXTS = {
    "english": lambda: articles("en"),
    "chinese": lambda: articles("zh"),
    "code": lambda: "\n".join(file.read_text() for file in sorted((ROOT / "minicpm_edge" / "runtime").glob("*.py"))),
}


def divergences(kernels, stored, bits, ids):
    """For each chunk: the mean KL divergence from float32 arithmetic on the same packed weights."""
    packed = Weights(stored, bits=bits, dtype=mx.float32)
    unpacked = Weights(stored, bits=bits, as_float32=True)
    packed.packed = True
    contexts = [Context(Target(stored.config, weights, kernels), None) for weights in (unpacked, packed)]
    assert [context.buffers[0].dtype for context in contexts] == [mx.float32, mx.uint8]
    for start in range(0, len(ids), CHUNK):
        found = []
        for context in contexts:
            context.keep(output := run_alone(context, ids[start : start + CHUNK]), ids[start : start + CHUNK])
            found.append(log_softmax(np.array(output.logits), axis=1))
        yield float((np.exp(found[0]) * (found[0] - found[1])).sum(axis=1).mean())


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("bits", [8, 4])
def test_it_adds_little_divergence_over_a_long_text(demo, cpu, bits, text):
    stored = fetch_pair("demo", "none", None, HubSettings(), print).target
    found = list(divergences(cpu, stored, bits, demo.tokenize(TEXTS[text]()[:60_000])[:TOKENS]))
    print(f"KL at {bits} bits on {text}: {np.mean(found):.4f}, and {np.mean(found[-4:]):.4f} on the last 1,000 tokens")
    assert len(found) == TOKENS // CHUNK
    assert 0 < np.mean(found) <= 0.005
