"""Each of our kernels against MLX's own operation in float32."""

from itertools import pairwise

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.linalg import hadamard

from minicpm_edge.kernels.interface import AttentionShape, DraftHeads, LayerWeights, Segment
from minicpm_edge.kernels.matrix import Matrix
from minicpm_edge.kernels.mlx_ops.kernels import MlxKernels
from minicpm_edge.models.cache import KVCache
from minicpm_edge.models.config import StackConfig
from minicpm_edge.options import Sampling

ORACLE = MlxKernels(as_float32=True)
seeds = st.integers(0, 2**31)
dtypes = st.sampled_from([mx.float32, mx.float16, mx.bfloat16])
packings = st.tuples(st.sampled_from([2, 3, 4, 5, 6, 8]), st.sampled_from([32, 64, 128]))
quick = settings(max_examples=40)


@pytest.fixture(autouse=True, scope="module")
def uncompiled():
    """Or else the oracle would call the compiler for each new shape."""
    mx.disable_compile()
    yield
    mx.enable_compile()


def normal(random, *shape, scale=1.0):
    """In one of three layouts, since MLX hands out views."""
    values = (random.standard_normal(shape) * scale).astype(np.float32)
    return [
        lambda: mx.array(values),
        lambda: mx.array(np.ascontiguousarray(values.T)).T,
        lambda: mx.array(np.repeat(values, 2, axis=-1))[..., ::2],
    ][random.integers(3)]()


def weights(random, outputs, inputs, dtype=mx.float32, packing=None):
    matrix = Matrix(normal(random, outputs, inputs, scale=inputs**-0.5).astype(dtype))
    return matrix.packed(packing[0], [packing[1]]) if packing else matrix


def exact(matrix):
    return Matrix(matrix.astype(mx.float32)._replace(lora=matrix.lora).dense())


def close(ours, theirs, tolerance=2e-5):
    ours, theirs = np.array(ours), np.array(theirs)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max(initial=1e-30))


@quick
@given(seeds, dtypes, st.integers(0, 20) | st.just(131), st.integers(1, 150), st.integers(1, 100))
def test_dense_products_and_rows(cpu, seed, dtype, rows, inputs, outputs):
    random = np.random.default_rng(seed)
    matrix, x = weights(random, outputs, inputs, dtype), normal(random, rows, inputs)
    close(cpu.linear(matrix)(x), np.array(x) @ np.array(exact(matrix).weight).T)
    ids = mx.array(random.integers(outputs, size=(2, 3)).astype(np.int32))
    assert mx.array_equal(cpu.linear(matrix).rows(ids), exact(matrix).rows(ids))


@quick
@given(seeds, dtypes, packings, st.integers(1, 20) | st.just(131), st.integers(1, 3), st.integers(1, 100))
def test_packed_products_are_exact_where_rounding_loses_nothing(cpu, seed, dtype, packing, rows, groups, outputs):
    random, inputs = np.random.default_rng(seed), groups * packing[1]
    matrix = weights(random, outputs, inputs, dtype, packing)
    # Whole steps of a size that differs by group. One quad has the outliers, and another sets the scale.
    x = random.integers(-31, 32, (rows, inputs)).astype(np.float32)
    for quads in x.reshape(-1, min(packing[1], 64) // 4, 4):
        outlier = random.integers(len(quads))
        quads[outlier] = random.permutation([-1000, *random.integers(-1000, 1000, 3)])
        quads[outlier ^ 2], quads[outlier ^ 3] = (126, -5, 0, 0), 0
    x = mx.array(x * np.repeat(2.0 ** random.integers(-3, 3, (rows, groups)), packing[1], axis=1))
    close(cpu.linear(matrix)(x), exact(matrix)(x), 1e-4)
    ids = mx.array(random.integers(outputs, size=5).astype(np.uint32))
    close(cpu.linear(matrix).rows(ids), exact(matrix).rows(ids))


@quick
@given(seeds, packings, st.sampled_from([1e-25, 1.0, 1e25]), st.sampled_from([1, 1000]))
def test_rounding_moves_each_input_by_at_most_half_a_step(cpu, seed, packing, scale, outlier):
    random = np.random.default_rng(seed)
    matrix, x = Matrix(mx.eye(256)).packed(packing[0], packing[1:]), np.array(normal(random, 5, 256, scale=scale))
    x[:, 77] *= outlier
    peaks = np.sort(np.abs(x).reshape(5, 4, 16, 4).max(-1))
    steps = np.repeat(np.maximum(4 * peaks[..., -2], peaks[..., -1] / 8) / 110, 64, axis=1)
    assert (np.abs(np.array(cpu.linear(matrix)(mx.array(x))) - x) <= steps / 2).all()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("pattern", [(1, 1), (-1, -1), (1, -1), (1, 0), (0.504, 0.496), (0, 0)])
@pytest.mark.parametrize("outlier", [1, 16, 1000])
def test_the_largest_codes_times_the_largest_inputs_do_not_saturate(cpu, bits, pattern, outlier):
    ones = mx.ones((3, 1))
    matrix = Matrix(mx.full((3, 2 * bits), 2**32 - 1, mx.uint32), ones, 0 * ones, 64, bits)
    x = mx.array([pattern * 32], mx.float32)
    x[:, 20:24] *= outlier
    close(cpu.linear(matrix)(x), matrix(x), 0.04)


@pytest.mark.parametrize("packing", [None, (4, 32), (8, 64)])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_and_no_other(cpu, packing, bad):
    random = np.random.default_rng(0)
    x = np.array(normal(random, 3, 128))
    x[1, 70] = bad
    for y in (
        cpu.linear(weights(random, 9, 128, packing=packing))(mx.array(x)),
        cpu.rms_norm(mx.array(x), mx.ones(128), 0),
    ):
        assert np.isfinite(y).mean(axis=1).tolist() == [1, 0, 1]


@quick
@given(seeds, st.integers(1, 9), st.integers(1, 40))
def test_matrices_side_by_side_with_adapters(cpu, seed, rank, outputs):
    random = np.random.default_rng(seed)
    adapted = weights(random, outputs, 50)._replace(lora=(normal(random, rank, 50), normal(random, outputs, rank)))
    matrices, x = (adapted, weights(random, 7, 50, mx.float16), adapted), normal(random, 3, 50)
    close(cpu.linear(*matrices)(x), ORACLE.linear(*map(exact, matrices))(x))
    close(cpu.linear(adapted).rows(mx.array([0])), adapted.rows(mx.array([0])))


@quick
@given(seeds, st.integers(1, 9), st.integers(1, 2100), st.sampled_from([0, 1e-10, 1, 1e10]))
def test_norms(cpu, seed, rows, width, scale):
    random = np.random.default_rng(seed)
    x, weight = normal(random, rows, width, scale=scale), normal(random, width)
    close(cpu.rms_norm(x, weight, 1e-6), ORACLE.rms_norm(x, weight, 1e-6))


def layer_weights(random, heads, hidden=24, wide=35, packing=None, qk_norm=False, sharpness=1):
    def matrix(outputs, inputs):
        return weights(random, outputs, inputs, packing=packing)

    return LayerWeights(
        normal(random, hidden, scale=sharpness),
        (matrix((heads.queries + 2 * heads.keys) * heads.size, hidden),),
        normal(random, heads.queries + heads.keys, 1, heads.size) if qk_norm else None,
        matrix(hidden, heads.queries * heads.size),
        normal(random, hidden, scale=sharpness),
        (matrix(wide, hidden), matrix(wide, hidden)),
        matrix(hidden, wide),
    )


def rotation(size):
    """The Hadamard transform, on the largest blocks that divide a head."""
    block = size & -size
    return np.kron(np.eye(size // block), hadamard(block) / block**0.5)


def quantized(rows):
    scales = np.abs(rows).max(-1, keepdims=True).astype(np.float32) / 127
    codes = np.round(rows / np.maximum(scales, 1e-30))
    padded = np.pad(codes, [(0, 0)] * 3 + [(0, -rows.shape[-1] % 8)])
    return np.concatenate([(padded + 128).astype(np.uint8), scales.view(np.uint8)], axis=-1)


def contents_of(cache, size):
    """Its keys and its values, as floats."""
    keys, values = map(np.array, cache.buffers)
    if keys.dtype != np.uint8:
        return [keys, values]
    keys, values = ((rows[..., :size] - 128.0) * rows[..., -4:].copy().view(np.float32) for rows in (keys, values))
    return [keys @ rotation(size), values]


def cache_of(heads, contents, dtype=mx.float32):
    """`contents` is [buffers, 1, heads, rows, size]."""
    sizes = dict.fromkeys(StackConfig.__annotations__, 1)
    cache = KVCache(StackConfig(**sizes | {"num_key_value_heads": heads.keys, "head_dim": heads.size}), dtype)
    if dtype == mx.uint8:
        contents = [quantized(contents[0] @ rotation(heads.size)), quantized(contents[1])]
    cache.buffers = [mx.array(buffer).astype(dtype) for buffer in contents]
    return cache


all_heads = st.builds(
    lambda sharing, keys, half: AttentionShape(sharing * keys, keys, 2 * half, 1e-6, 1e4),
    st.sampled_from([1, 3, 8]),
    st.integers(1, 3),
    st.sampled_from([1, 5, 16, 25, 64]),
)
spans = st.tuples(st.sampled_from([0, 1, 31, 63, 255, 256, 300]), st.integers(1, 25), st.floats(0, 1))


@quick
@given(
    seeds,
    all_heads,
    st.lists(spans, min_size=1, max_size=3),
    st.sampled_from(["causal", "wanted_only", "block"]),
    st.sampled_from([1, 6]),
)
@example(0, AttentionShape(8, 1, 32, 1e-6, 5e6), [(16384, 11, 1)], "causal", 1)
def test_a_layer_and_what_it_leaves_in_the_caches(cpu, seed, heads, shapes, kind, sharpness):
    random = np.random.default_rng(seed)
    layer = layer_weights(random, heads, qk_norm=kind == "block", sharpness=sharpness)
    x = normal(random, sum(rows for _, rows, _ in shapes), 24)
    contents = [
        random.standard_normal((2, 1, heads.keys, start + rows + 2, heads.size)).astype(np.float16)
        for start, rows, _ in shapes
    ]
    found = []
    for kernels in (cpu, ORACLE):
        segments = [
            Segment(
                cache_of(heads, own),
                start,
                rows,
                int(share * rows),
                int(share * start * (kind == "block")),
            )
            for own, (start, rows, share) in zip(contents, shapes, strict=True)
        ]
        run = (kernels.block_pass if kind == "block" else kernels.causal_pass)(heads, segments)
        y = run.layer(0, kernels.layer(heads, layer), x, kind == "wanted_only")
        found.append([y, *(buffer for segment in segments for buffer in segment.cache.buffers)])
    # An angle's float32 error grows with the position, and sharp scores magnify any error in a key.
    error = 1e-5 + 2e-7 * max(start for start, _, _ in shapes)
    for ours, theirs in zip(*found, strict=True):
        close(ours, theirs, error * sharpness**2)


@quick
@given(seeds, all_heads, spans, st.booleans())
@example(0, AttentionShape(8, 1, 128, 1e-6, 5e6), (16384, 11, 0), True)
def test_attention_on_an_8_bit_cache_and_what_it_leaves_there(cpu, seed, heads, shape, causal):
    random, (start, rows, share) = np.random.default_rng(seed), shape
    # The layer adds nothing to its input but attention, so an error in that has nothing to hide behind.
    layer = layer_weights(random, heads, qk_norm=not causal)._replace(down_proj=Matrix(mx.zeros((24, 35))))
    x, contents = normal(random, rows, 24), random.standard_normal((2, 1, heads.keys, start + rows + 2, heads.size))
    contents[1] *= random.uniform(0.1, 2, (start + rows + 2, 1))  # Each value has a scale of its own.
    ours = cache_of(heads, contents, mx.uint8)
    found = []
    for kernels, cache in ((cpu, ours), (ORACLE, cache_of(heads, contents_of(ours, heads.size)))):
        segment = Segment(cache, start, rows, rows, 0 if causal else int(share * start))
        run = (kernels.causal_pass if causal else kernels.block_pass)(heads, [segment])
        found.append([run.layer(0, kernels.layer(heads, layer), x) - x, *contents_of(cache, heads.size)])
    for own, theirs, tolerance in zip(*found, (0.06, 0.02, 0.005), strict=True):
        close(own, theirs, tolerance)


@quick
@given(seeds, all_heads, st.lists(spans, min_size=1, max_size=3), st.integers(1, 3))
def test_the_drafts_context(cpu, seed, heads, shapes, layers):
    random = np.random.default_rng(seed)
    projected = normal(random, sum(rows for _, rows, _ in shapes), 2 * layers * heads.keys * heads.size)
    k_norm, found = normal(random, layers * heads.keys, 1, heads.size), []
    for kernels in (cpu, ORACLE):
        blank = np.ones((2 * layers, 1, heads.keys, 330, heads.size), np.float32)
        segments = [Segment(cache_of(heads, blank), start, rows) for start, rows, _ in shapes]
        kernels.write_context(heads, segments, projected, k_norm)
        found.append(mx.stack([buffer for segment in segments for buffer in segment.cache.buffers]))
    close(*found, 1e-4)


@quick
@given(seeds, st.sampled_from([None, (4, 32), (8, 64)]), st.lists(st.integers(1, 279), max_size=6), st.integers(1, 5))
def test_a_row_has_the_same_bits_in_any_chunk_beside_any_neighbour_on_any_threads(
    cpu, set_threads, seed, packing, cuts, threads
):
    random, heads = np.random.default_rng(seed), AttentionShape(6, 2, 32, 1e-6, 1e4)
    layer = cpu.layer(heads, layer_weights(random, heads, 64, 128, packing))
    x, blank = normal(random, 280, 64), np.zeros((2, 1, 2, 280, 32), np.float32)
    own, other = (cache_of(heads, blank, cpu.cache_dtype(bool(packing))) for _ in range(2))
    set_threads(1)
    whole = np.array(cpu.causal_pass(heads, [Segment(other, 0, 280)]).layer(0, layer, x))
    set_threads(threads)
    edges = sorted({0, *cuts, 280})
    for start, end in pairwise(edges):
        beside = int(random.integers(1, 9))
        run = cpu.causal_pass(heads, [Segment(other, 3, beside), Segment(own, start, end - start)])
        assert np.array_equal(
            run.layer(0, layer, mx.concatenate([x[:beside], x[start:end]]))[beside:], whole[start:end]
        )


@quick
@given(seeds, st.integers(1, 9), st.integers(1, 1100))
def test_the_noise_is_mlxs_own(cpu, seed, rows, width):
    key = mx.random.key(seed * 2**31 + 1)
    np.testing.assert_allclose(cpu.gumbel(key, rows, width), ORACLE.gumbel(key, rows, width), atol=3e-6)


@quick
@given(seeds, st.integers(1, 300), st.sampled_from([0, np.nan, np.inf, -np.inf]))
def test_peaks_and_the_first_of_the_best(cpu, seed, width, odd):
    random = np.random.default_rng(seed)
    logits = np.round(np.array(normal(random, 4, width)))
    logits[0, random.integers(width)], logits[1] = odd, -np.inf
    np.testing.assert_array_equal(cpu.peaks(mx.array(logits)), logits.max(-1, keepdims=True))
    tokens = np.array(cpu.argmax(mx.array(logits)))
    assert np.array_equal(tokens[1:], logits[1:].argmax(-1))
    assert tokens[0] < width


@settings(max_examples=80)
@given(
    seeds,
    st.sampled_from([1, 7, 50, 333]),
    st.sampled_from([0.01, 0.7, 1, 5]),
    st.sampled_from([0, 1, 5, 10**12]),
    st.sampled_from([0.01, 0.5, 0.95, 1]),
    st.sampled_from([0, 0.1, 1]),
)
def test_sampling(cpu, seed, width, temperature, top_k, top_p, min_p):
    random, chosen = (
        np.random.default_rng(seed),
        Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p),
    )
    logits = np.array(normal(random, 8, width, scale=2))
    logits[:, 1::3] = -np.inf
    arrays = mx.array(logits), mx.array(random.gumbel(size=(8, width)).astype(np.float32))
    choices = [kernels.sample(*arrays, chosen) for kernels in (cpu, ORACLE)]
    ours, theirs = ([choice.token(row) for row in range(8)] for choice in choices)
    assert ours == theirs


@quick
@given(seeds, st.integers(1, 3), st.sampled_from([1, 20, 64, 101]), st.booleans(), st.sampled_from([None, (4, 32)]))
def test_the_drafts_chain_is_the_best_path_of_the_lattice(cpu, seed, blocks, width, noisy, packing):
    random = np.random.default_rng(seed)
    head, w1, w2 = weights(random, 101, 20), *(weights(random, 101, 32, packing=packing) for _ in range(2))
    hidden, noise = (
        normal(random, 7 * blocks, 20, scale=0.2),
        normal(random, 7 * blocks, 101, scale=0.1) if noisy else None,
    )
    anchors = random.integers(101, size=blocks).tolist()
    (candidates, scores, previous), theirs = (
        map(
            np.array,
            kernels.lattice(
                DraftHeads(kernels.linear(head), None, kernels.linear(w1), kernels.linear(w2)),
                hidden,
                noise,
                anchors,
                width,
            ),
        )
        for kernels in (cpu, ORACLE)
    )
    all_candidates, all_scores, all_previous = theirs
    assert np.array_equal(candidates, all_candidates)
    for row in range(7 * blocks):
        before = scores[row - 1, 0].argmax() if row % 7 else 0
        np.testing.assert_allclose(scores[row, 0], all_scores[row, before], atol=1e-5)
        close(previous[row, 0], all_previous[row, before])


def test_what_they_cannot_take_raises(cpu):
    random, heads = np.random.default_rng(0), AttentionShape(2, 1, 8, 1e-6, 1e4)
    packed, good = weights(random, 8, 64, packing=(4, 64)), layer_weights(random, heads)
    linear, x = cpu.linear(packed), mx.ones((3, 24))

    def run(heads=heads, layer=good, x=x, contents=(2, 1, 1, 5, 8), dtype=mx.float32, **changes):
        segment = Segment(cache_of(heads, np.zeros(contents, np.float32), dtype), 2, 3)._replace(**changes)
        return cpu.causal_pass(heads, [segment]).layer(0, cpu.layer(heads, layer), x)

    mx.eval(run())
    for call in (
        lambda: linear(mx.ones((2, 63))),
        lambda: linear(mx.ones(64)),
        lambda: linear(mx.ones((2, 64), mx.float16)),
        lambda: linear.rows(mx.array([0.5])),
        lambda: cpu.linear(),
        lambda: cpu.linear(Matrix(mx.ones((0, 4)))),
        lambda: cpu.linear(Matrix(mx.ones((4, 4), mx.int32))),
        lambda: cpu.linear(packed._replace(bits=8)),
        lambda: cpu.linear(packed._replace(bits=7)),
        lambda: cpu.linear(packed._replace(group_size=16)),
        lambda: cpu.linear(packed._replace(biases=packed.biases[1:])),
        lambda: cpu.linear(packed._replace(lora=(mx.ones((2, 64)), mx.ones((8, 3))))),
        lambda: cpu.linear(packed, weights(random, 8, 32)),
        lambda: cpu.rms_norm(x, mx.ones(23), 0),
        lambda: cpu.argmax(mx.ones((2, 0))),
        lambda: cpu.gumbel(mx.ones(3, mx.uint32), 1, 1),
        lambda: cpu.gumbel(mx.random.key(0), 2**20, 2**20),
        lambda: cpu.sample(x, x[:2], Sampling(temperature=1)),
        lambda: cpu.lattice(DraftHeads(linear, None, linear, linear), mx.ones((7, 64)), None, [0, 1], 4),
        lambda: cpu.lattice(DraftHeads(linear, None, linear, linear), mx.ones((7, 64)), None, [0], 9),
        lambda: cpu.write_context(
            heads, [Segment(cache_of(heads, np.zeros((2, 1, 1, 5, 8))), 0, 3)], x, mx.ones((1, 1, 8))
        ),
        lambda: run(start=3),
        lambda: run(start=-1),
        lambda: run(first=3),
        lambda: run(wanted=4),
        lambda: run(x=x[:2]),
        lambda: run(contents=(2, 1, 1, 5, 6)),
        lambda: run(contents=(1, 1, 1, 5, 8)),
        lambda: run(dtype=mx.bfloat16),
        lambda: run(heads=heads._replace(queries=3)),
        lambda: run(heads=heads._replace(keys=0)),
        lambda: run(layer=good._replace(down_proj=packed)),
        lambda: run(layer=good._replace(qk_norm=mx.ones((2, 1, 8)))),
    ):
        with pytest.raises(ValueError, match="The CPU kernels"):
            call()
    assert np.isnan(linear.rows(mx.array([8, -1]))).all()
