"""The race's scripted pair, at a small size: it must do what the race says of it."""

import numpy as np
import pytest

from bench.cpu.script import PASSAGE, RATES, draft_fill, script, target_fill
from bench.simulation.policies import FixedLength
from bench.synthetic import draft_values, narrow_values, write_model
from minicpm_edge.api.engine import open_session
from minicpm_edge.benchmark.arms import EngineArm, Task
from minicpm_edge.decoding.planning.values import Decision
from minicpm_edge.decoding.proposal import sigmoid

pytestmark = pytest.mark.long
TARGET = narrow_values(vocab_size=2048, hidden_size=512, quantization={"group_size": 64, "bits": 8})
DRAFT = draft_values(TARGET, markov_rank=256)


class AllSeven(FixedLength):
    """It also reports the draft's own chances, which it never calibrates."""

    def decide(self, offers):
        return [Decision(o, len(o.proposal.tokens), "", [*map(sigmoid, o.proposal.confidences)]) for o in offers]


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    model = write_model(folder / "target", TARGET, target_fill(TARGET))
    draft = write_model(folder / "draft", DRAFT, draft_fill(DRAFT))
    with open_session({"model": str(model), "draft": str(draft)}, lambda step: None) as session:
        yield session


@pytest.mark.parametrize("before", [0, 3000])
@pytest.mark.parametrize("rate", RATES)
def test_it_recites_the_script_at_the_set_rate_and_says_when_it_is_sure(session, rate, before):
    first, *passage = script(TARGET)[RATES.index(rate) * PASSAGE :][:PASSAGE]
    prompt = [*(20 + n * n % 200 for n in range(before)), first]
    reply = EngineArm(session, "auto", AllSeven(7))(Task(prompt, len(passage)))
    assert reply.tokens == passage
    assert (len(passage) - 1) / len(reply.rounds) == pytest.approx(rate, rel=0.07)
    chances, right = np.array(
        [
            (chance, n < played["accepted"])
            for played in reply.rounds
            for n, (chance, _) in enumerate(played["confidences"])
        ]
    ).T
    assert chances.mean() == pytest.approx(right.mean(), abs=0.15)
    assert 0.2 < np.corrcoef(chances, right)[0, 1] < 0.8  # The confidence informs, but is no oracle.
