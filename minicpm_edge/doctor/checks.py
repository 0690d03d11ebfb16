"""What `doctor` checks on a loaded pair."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count, product

import mlx.core as mx

from minicpm_edge.benchmark.arms import EngineArm, Task
from minicpm_edge.benchmark.baseline import load_baseline, logits_by_layer
from minicpm_edge.benchmark.probes import all_logits, first_difference
from minicpm_edge.benchmark.workloads import built_in
from minicpm_edge.doctor.findings import Finding
from minicpm_edge.kernels.choice import FALLBACK
from minicpm_edge.kernels.interface import Segment
from minicpm_edge.kernels.mlx_ops.attention import CausalAttention
from minicpm_edge.kernels.mlx_ops.kernels import MlxKernels
from minicpm_edge.models.cache import KVCache
from minicpm_edge.options import Sampling
from minicpm_edge.runtime.batcher import Batcher
from minicpm_edge.runtime.session import Session

_REPLY_TOKENS = 96
_LEAST_TOKENS_A_ROUND = 1.5
# Rounding in 16 bits gives a mean KL divergence near 0.001. A wrong RoPE, norm or layout gives 0.1 and up.
_MOST_DIVERGENCE = 0.02
# Metal turns to its two-pass attention kernel at 1,024 or 4,096 keys, by chip, and that once failed on M1 and M2.
_LONG_CONTEXTS, _MOST_ATTENTION_ERROR = (1100, 4200), 0.05
_REPORT = "Please report it, with the output of `minicpm-edge doctor --json`."


def _against_mlx_lm(session: Session, tokens: list[int], batcher: Batcher) -> Finding:
    ours = all_logits(batcher.models.target, tokens)
    mx.eval(ours)
    pair, precision = session.pair, session.peer_precision
    theirs = logits_by_layer(load_baseline(pair.target, precision, pair.adapter), tokens)
    p, q = (logits - mx.logsumexp(logits, axis=-1, keepdims=True) for logits in (theirs, ours))
    divergence = float((mx.exp(p) * (p - q)).sum(axis=-1).mean())
    detail = f"KL divergence from mlx-lm {abs(divergence):.5f}, largest gap {float(mx.abs(ours - theirs).max()):.3f}"
    mx.clear_cache()
    advice = f"The two runtimes disagree on these weights, so do not rely on the answers. {_REPORT}"
    return Finding.of("Logits", divergence < _MOST_DIVERGENCE, detail, advice)


def _attention_error(cache: KVCache, queries: mx.array, length: int) -> float:
    """Of the fused kernel on the last rows of a context, from plain float32, as a share of the result's size."""
    rows, size = queries.shape[2:]
    fused = CausalAttention(Segment(cache, length - rows, rows)).attend(0, queries)
    group = queries.shape[1] // cache.buffers[0].shape[1]
    keys, values = (mx.repeat(part.astype(mx.float32), group, axis=1) for part in cache.read(0, 0, length))
    seen = mx.arange(length) <= mx.arange(length - rows, length)[:, None]
    scores = mx.where(seen, queries.astype(mx.float32) @ keys.swapaxes(2, 3) * size**-0.5, -mx.inf)
    plain = mx.softmax(scores, axis=-1) @ values
    return float(mx.linalg.norm(fused - plain) / mx.linalg.norm(plain))


def _long_attention(batcher: Batcher) -> Finding:
    """On made-up keys, since a prompt long enough would take minutes on a slow machine."""
    target = batcher.models.target
    config, dtype, seeds = target.config, target.cache_dtype, map(mx.random.key, count())

    def made_up(heads: int, rows: int) -> mx.array:
        return mx.random.normal((1, heads, rows, config.head_dim), key=next(seeds)).astype(dtype)

    cache = KVCache(replace(config, num_hidden_layers=1), dtype)
    cache.buffers = [made_up(config.num_key_value_heads, max(_LONG_CONTEXTS)) for _ in range(2)]
    errors = [
        _attention_error(cache, made_up(config.num_attention_heads, rows), length)
        for length, rows in product(_LONG_CONTEXTS, (1, 4, 8))
    ]
    detail = f"within {max(errors):.1%} of float32 at up to {max(_LONG_CONTEXTS):,} keys"
    advice = f"Long prompts would get wrong answers on this machine. Upgrade MLX. {_REPORT}"
    return Finding.of("Attention", all(error < _MOST_ATTENTION_ERROR for error in errors), detail, advice)


def _same_text(session: Session, name: str, task: Task) -> Finding:
    plain, drafted = EngineArm(session, "off")(task), EngineArm(session, "auto")(task)
    found = session.inside(lambda batcher: first_difference(batcher.models.target, task, plain.tokens, drafted.tokens))
    detail = "the same with and without speculation"
    if found:
        verdict = "a near-tie" if found["near_tie"] else "not a near-tie"
        detail = f"parts at token {found['at']}, {verdict} (gap {found['gap']:.3f})"
    detail += f"; {drafted.tokens_per_second or 0:.0f} against {plain.tokens_per_second or 0:.0f} tokens/s"
    advice = f"Speculation changed the text. Use --schedule off for now. {_REPORT}"
    return Finding.of(f"Text, {name}", not found or found["near_tie"], detail, advice)


def _draft_helps(session: Session, name: str, task: Task) -> Finding:
    rounds = EngineArm(session, "fixed")(task).rounds
    rate = sum(played["accepted"] + 1 for played in rounds) / max(1, len(rounds))
    advice = (
        "The draft's weights are damaged, or it was trained for another model. Delete it and fetch or convert it "
        "again, or pass a matching --draft. Until then, --draft none gives the same text."
    )
    return Finding.of(f"Draft, {name}", rate >= _LEAST_TOKENS_A_ROUND, f"{rate:.2f} tokens a round", advice)


def check_kernels(session: Session) -> Finding:
    fallback = next((notice for notice in session.info.notices if notice.startswith(FALLBACK)), "")
    return Finding("Kernels", "note" if fallback else "pass", session.kernels.name, fallback)


def check_pair(session: Session) -> Iterator[Finding]:
    template = session.prompter.template
    math, code = (Task(template.encode(prompt.messages), _REPLY_TOKENS) for prompt in built_in()[:2])
    yield session.inside(partial(_against_mlx_lm, session, math.prompt))
    if isinstance(session.kernels, MlxKernels):
        yield session.inside(_long_attention)
    yield _same_text(session, "greedy", code)
    yield _same_text(session, "sampled", Task(math.prompt, _REPLY_TOKENS // 2, Sampling(temperature=1.0, top_p=0.95)))
    if session.info.draft:
        yield _draft_helps(session, "math", math)
        yield _draft_helps(session, "code", code)
    else:
        yield Finding("Draft", "note", "none is loaded")
