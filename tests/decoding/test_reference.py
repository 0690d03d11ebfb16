"""The real loop against decoding/reference.py."""

from itertools import chain
from pathlib import Path

import pytest

from minicpm_edge.decoding import reference
from tests.pairs import ROOT, SwingingCosts, at_once, inside, traced, use_costs

PROMPT = [20 + n % 9 for n in range(40)]


def reference_rounds(engine, prompt, max_tokens, **sampling):
    def decode(scheduler):
        return list(reference.decode(scheduler.models.target, scheduler.models.draft, prompt, max_tokens, **sampling))

    return inside(engine, decode)


def assert_same_rounds(engine, prompt, max_tokens, **sampling):
    reply, rounds = traced(engine, prompt, max_tokens=max_tokens, schedule="fixed", **sampling)
    first, *expected = reference_rounds(engine, prompt, len(reply.tokens), **sampling)
    assert reply.tokens == [*first, *chain.from_iterable(expected)][: len(reply.tokens)]
    assert len(rounds) == len(expected)
    # The end of the reply may cut the last round.
    assert [len(played.written) for played in rounds[:-1]] == [len(tokens) for tokens in expected[:-1]]
    assert max(map(len, expected)) > 1


@pytest.mark.parametrize("precision", ["float32", "native"])
@pytest.mark.parametrize("temperature", [0, 0.6, 1.5])
def test_a_fixed_schedule_writes_the_references_tokens_in_its_rounds(babbler, precision, temperature):
    with babbler.load(precision=precision) as engine:
        assert_same_rounds(engine, PROMPT, 80, temperature=temperature, seed=3)


def test_on_the_16_bit_path_of_a_mac_too(babbler, mlx_kernels):
    with babbler.load(precision="native") as engine:
        assert_same_rounds(engine, PROMPT, 60, temperature=1, seed=4)


def test_a_planned_batch_writes_the_references_tokens(engine):
    asks = [(PROMPT[n:], {"max_tokens": 40 + 9 * n, "temperature": n % 2, "seed": n}) for n in range(4)]
    use_costs(engine, SwingingCosts())
    replies = [stream.wait() for stream in at_once(engine, asks)]
    for (prompt, options), reply in zip(asks, replies, strict=True):
        assert (
            reply.tokens == [*chain.from_iterable(reference_rounds(engine, prompt, **options))][: options["max_tokens"]]
        )


@pytest.mark.long
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_on_the_demo_pair(demo, temperature):
    prompt = demo.tokenize("def is_prime(n):\n    if n < 2:\n")
    assert_same_rounds(demo, prompt, 24, temperature=temperature, seed=1)


def test_the_manual_prints_it_whole_and_it_fits_one_screen():
    source = Path(reference.__file__).read_text()
    assert f"```python\n{source}```" in (ROOT / "docs" / "decoding.md").read_text()
    assert len(source.splitlines()) <= 60
