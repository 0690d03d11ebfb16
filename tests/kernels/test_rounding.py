"""What rounding a product's inputs to 8 bits costs a real model, whose activations have outliers."""

import numpy as np
import pytest
from scipy.special import log_softmax

from minicpm_edge import Engine
from minicpm_edge.benchmark.probes import all_logits
from tests.pairs import ROOT, inside
from tests.terminal import run


def log_probabilities(folder, precision, text):
    with Engine.load(folder, draft="none", precision=precision) as engine:
        ids = engine.tokenize(text)[:384]
        return log_softmax(inside(engine, lambda scheduler: np.array(all_logits(scheduler.models.target, ids))), axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [8, 4])
def test_it_adds_little_divergence_to_float32_on_the_same_weights(demo, tmp_path, bits):
    run(
        "convert",
        demo._session.pair.target.folder,
        tmp_path / "packed",
        "--bits",
        bits,
        "--no-report",
        "--no-calibrate",
    )
    divergences = {}
    for file in sorted((ROOT / "minicpm_edge/conversion/texts").glob("*.txt")):
        p, q = (log_probabilities(tmp_path / "packed", kind, file.read_text()) for kind in ("float32", "native"))
        divergences[file.stem] = round(float((np.exp(p) * (p - q)).sum(axis=1).mean()), 4)
    print(f"KL at {bits} bits: {divergences}")
    assert 0 < max(divergences.values()) <= 0.005
