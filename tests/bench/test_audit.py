"""What a round asks of the hardware at MiniCPM5's shapes, held to what mlx-dspark 0.20.3 was counted to ask."""

import mlx.core as mx
import pytest

from bench.audit import count_ours, hollow_pair
from bench.common import SAMPLINGS
from minicpm_edge.kernels.mlx_ops import sampling
from minicpm_edge.options import Sampling

TARGET_MB, PEER_MB, PEER_NODES = 1265, 1695, 2190


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return hollow_pair(tmp_path_factory.mktemp("hollow"), 4)


@pytest.mark.parametrize(("kind", "megabytes", "waits"), [("plain", TARGET_MB, 1), ("fixed", PEER_MB, 2)])
def test_the_counted_bytes_are_those_of_the_weights_and_each_model_takes_one_wait(pair, kind, megabytes, waits):
    count = count_ours(pair, SAMPLINGS["sampled"], kind)
    assert (count.weight_bytes / 1e6, count.waits) == (pytest.approx(megabytes, abs=1), waits)


def test_a_scheduled_top_p_round_is_lean(pair):
    count = count_ours(pair, SAMPLINGS["sampled"], "auto")
    assert (count.waits, count.vocabulary_sorts) == (2, 0)
    assert count.nodes < 0.66 * PEER_NODES
    assert count.weight_bytes / 1e6 - TARGET_MB < 0.75 * (PEER_MB - TARGET_MB)


def test_top_k_sorts_no_vocabulary_and_a_sort_would_be_counted(pair, monkeypatch):
    assert count_ours(pair, Sampling(temperature=1, top_k=40), "fixed").vocabulary_sorts == 0
    monkeypatch.setattr(sampling, "largest", lambda scores, count: (None, mx.topk(scores, count, axis=-1)))
    assert count_ours(pair, Sampling(temperature=1, top_k=40), "fixed").vocabulary_sorts == 8


@pytest.mark.long
def test_four_requests_read_the_weights_once(pair):
    alone, four = count_ours(pair, Sampling(), "auto"), count_ours(pair, Sampling(), "auto", 4)
    assert (alone.waits, four.waits) == (2, 2)
    assert four.weight_bytes < 1.01 * alone.weight_bytes
