"""The kernels' fused layers against the plain one in models/layer.py."""

import mlx.core as mx
import numpy as np
import pytest

from minicpm_edge.checkpoint.pair import fetch_pair
from minicpm_edge.checkpoint.sources import HubSettings
from minicpm_edge.checkpoint.weights import Weights
from minicpm_edge.kernels.choice import choose_kernels
from minicpm_edge.kernels.interface import Segment
from minicpm_edge.models.cache import KVCache
from minicpm_edge.models.layer import attention_shape, read_layer
from tests.pairs import DATA, FLOAT32_TOLERANCE


@pytest.fixture(scope="module")
def tiny():
    return fetch_pair(DATA / "tiny" / "target", DATA / "tiny" / "draft", None, HubSettings(), print)


@pytest.mark.parametrize("model", ["target", "draft"])
@pytest.mark.parametrize(("cached", "rows"), [(0, 1), (0, 7), (5, 8), (140, 7), (30, 100)])
def test_a_fused_layer_with_a_cache_computes_the_plain_layer(tiny, either_kernels, model, cached, rows):
    kernels = choose_kernels(None, True, print, lambda job: job())
    stored, is_draft = getattr(tiny, model), model == "draft"
    config, shape, total = stored.config, attention_shape(stored.config), cached + rows
    plain = read_layer(config, Weights(stored, as_float32=True), "layers.0" if is_draft else "model.layers.0", is_draft)
    fused, cache = kernels.layer(shape, plain.fused()), KVCache(config, mx.float32, total)
    x = mx.random.normal((total, config.hidden_size), key=mx.random.key(total))
    if cached:
        mx.eval(kernels.causal_pass(shape, [Segment(cache, 0, cached)]).layer(0, fused, x[:cached]), cache.buffers)
    # The target's rows see those before them, and the draft's rows see their whole block.
    begin_pass = kernels.block_pass if is_draft else kernels.causal_pass
    mask = mx.ones((total, total), mx.bool_) if is_draft else mx.tri(total, dtype=mx.bool_)
    found = begin_pass(shape, [Segment(cache, cached, rows)]).layer(0, fused, x[cached:])
    np.testing.assert_allclose(np.array(found), np.array(plain(x, mask)[cached:]), atol=FLOAT32_TOLERANCE, rtol=0)
