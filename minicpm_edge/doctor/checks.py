"""What `doctor` checks on a loaded pair."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, count, product
from typing import Any

import mlx.core as mx

from minicpm_edge.benchmark.arms import EngineArm, ReplyTiming, Task
from minicpm_edge.benchmark.baseline import load_baseline, logits_by_layer
from minicpm_edge.benchmark.machine import peer_precision
from minicpm_edge.benchmark.probes import all_logits, first_difference
from minicpm_edge.benchmark.workloads import built_in
from minicpm_edge.decoding import reference
from minicpm_edge.doctor.findings import Finding
from minicpm_edge.kernels.interface import Segment
from minicpm_edge.kernels.mlx_ops.attention import CausalAttention
from minicpm_edge.kernels.mlx_ops.kernels import MlxKernels
from minicpm_edge.models.cache import KVCache
from minicpm_edge.models.layer import attention
from minicpm_edge.options import Sampling
from minicpm_edge.runtime.scheduler import Scheduler
from minicpm_edge.runtime.session import LocalSession

_REPLY_TOKENS = 96
_LEAST_TOKENS_A_ROUND = 1.5
_ROUNDS_TOLERANCE = 0.2
# Rounding in 16 bits gives a mean KL divergence near 0.001. A wrong RoPE, norm or layout gives 0.1 and up.
_MOST_DIVERGENCE = 0.02
# Metal turns to its two-pass attention kernel at 1,024 or 4,096 keys, by chip, and that once failed on M1 and M2.
_LONG_CONTEXTS, _MOST_ATTENTION_ERROR = (1100, 4200), 0.05
_REPORT = "Please report it, with the output of `minicpm-edge doctor --json`."


def _against_mlx_lm(session: LocalSession, tokens: list[int], scheduler: Scheduler) -> Finding:
    ours = all_logits(scheduler.models.target, tokens)
    mx.eval(ours)
    pair, precision = session.pair, peer_precision(session)
    theirs = logits_by_layer(load_baseline(pair.target, precision, pair.adapter), tokens)
    p, q = (logits - mx.logsumexp(logits, axis=-1, keepdims=True) for logits in (theirs, ours))
    divergence = float((mx.exp(p) * (p - q)).sum(axis=-1).mean())
    detail = f"KL divergence from mlx-lm {abs(divergence):.5f}, largest gap {float(mx.abs(ours - theirs).max()):.3f}"
    mx.clear_cache()
    advice = f"The two runtimes disagree on these weights, so do not rely on the answers. {_REPORT}"
    return Finding.of("Logits", divergence < _MOST_DIVERGENCE, detail, advice)


def _attention_error(cache: KVCache, queries: mx.array, length: int) -> float:
    """The fused kernel's relative error on the last rows of a context, against plain attention in float32."""
    rows = queries.shape[2]
    fused = CausalAttention(Segment(cache, length - rows, rows)).attend(0, queries)
    keys, values = (part[0].astype(mx.float32) for part in cache.read(0, 0, length))
    causal = mx.arange(length) <= mx.arange(length - rows, length)[:, None]
    plain = attention(queries[0].astype(mx.float32), keys, values, causal)
    return float(mx.linalg.norm(fused - plain) / mx.linalg.norm(plain))


def _long_attention(scheduler: Scheduler) -> Finding:
    """On made-up keys, since a prompt long enough would take minutes on a slow machine."""
    target = scheduler.models.target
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


def _describe(difference: dict[str, Any]) -> str:
    verdict = "a near-tie" if difference["near_tie"] else "not a near-tie"
    return f"differs from token {difference['at']} on, {verdict} (gap {difference['gap']:.3f})"


def _same_text(session: LocalSession, name: str, task: Task) -> Finding:
    plain, drafted = EngineArm(session, "off")(task), EngineArm(session, "auto")(task)
    found = session.inside(
        lambda scheduler: first_difference(scheduler.models.target, task, plain.tokens, drafted.tokens)
    )
    detail = _describe(found) if found else "the same with and without speculation"
    detail += f"; {drafted.tokens_per_second or 0:.0f} against {plain.tokens_per_second or 0:.0f} tokens/s"
    advice = f"Speculation changed the text. Use --schedule off for now. {_REPORT}"
    return Finding.of(f"Text, {name}", not found or found["near_tie"], detail, advice)


def _against_reference(session: LocalSession, name: str, task: Task, fixed: ReplyTiming) -> Finding:
    """The real loop must write the tokens of decoding/reference.py, in the same rounds."""

    def compare(scheduler: Scheduler) -> tuple[list[list[int]], dict[str, Any] | None]:
        target, draft = scheduler.models.target, scheduler.models.draft
        assert draft
        rounds = [
            *reference.decode(target, draft, task.prompt, len(fixed.tokens), task.sampling.temperature, task.seed)
        ]
        return rounds, first_difference(target, task, fixed.tokens, [*chain.from_iterable(rounds)])

    rounds, difference = session.inside(compare)
    # The first token comes from the prefill, and the end of the reply may cut the last round.
    expected, found = [len(tokens) - 1 for tokens in rounds[1:]], [played["accepted"] for played in fixed.rounds]
    if difference:
        passed, detail = difference["near_tie"], _describe(difference)
    elif found[:-1] == expected[:-1]:
        passed, detail = True, f"the reference's {len(fixed.tokens)} tokens, in its {len(expected)} rounds"
    else:
        # In 16 bits, a near-tie in the draft moves the end of a round, and leaves the text as it is.
        in_16_bits = session.info.precision == "native" and isinstance(session.kernels, MlxKernels)
        passed = in_16_bits and abs(len(found) - len(expected)) <= 1 + _ROUNDS_TOLERANCE * len(expected)
        detail = f"the reference's tokens, in other rounds: {len(found)} against {len(expected)}"
    return Finding.of(f"Loop, {name}", passed, detail, f"Use --schedule off for now. {_REPORT}")


def _draft_helps(name: str, fixed: ReplyTiming) -> Finding:
    rate = sum(played["accepted"] + 1 for played in fixed.rounds) / max(1, len(fixed.rounds))
    advice = (
        "The draft's weights are damaged, or it was trained for another model. Delete it and fetch or convert it "
        "again, or pass a matching --draft. Until then, --draft none gives the same text."
    )
    return Finding.of(f"Draft, {name}", rate >= _LEAST_TOKENS_A_ROUND, f"{rate:.2f} tokens a round", advice)


def check_kernels(session: LocalSession) -> Finding:
    fallback = session.kernels.fallback
    return Finding("Kernels", "note" if fallback else "pass", session.kernels.name, fallback)


def check_pair(session: LocalSession) -> Iterator[Finding]:
    template = session.prompter.template
    math, code = (Task(template.encode(prompt.messages), _REPLY_TOKENS) for prompt in built_in()[:2])
    yield session.inside(partial(_against_mlx_lm, session, math.prompt))
    if isinstance(session.kernels, MlxKernels):
        yield session.inside(_long_attention)
    yield _same_text(session, "greedy", code)
    yield _same_text(session, "sampled", Task(math.prompt, _REPLY_TOKENS // 2, Sampling(temperature=1.0, top_p=0.95)))
    if session.info.draft:
        fixed, sampled = EngineArm(session, "fixed"), Task(code.prompt, _REPLY_TOKENS // 3, Sampling(temperature=1.0))
        of_math = fixed(math)
        yield _against_reference(session, "greedy", math, of_math)
        yield _against_reference(session, "sampled", sampled, fixed(sampled))
        yield _draft_helps("math", of_math)
        yield _draft_helps("code", fixed(code))
    else:
        yield Finding("Draft", "note", "none is loaded")
