"""The packed, 16-bit path that a Mac runs, with mlx-lm as the oracle."""

import json
import shutil

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model

from bench.sequences import decoding_from
from bench.synthetic import draft_values, narrow_values, write_model
from minicpm_edge import Engine
from minicpm_edge.benchmark.arms import Task
from minicpm_edge.benchmark.probes import first_difference, read_alone, run_alone
from minicpm_edge.checkpoint.pair import fetch_pair
from minicpm_edge.checkpoint.sources import HubSettings
from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.drafting.lattice import start_lattices
from minicpm_edge.decoding.sampling.sampler import Sampler
from minicpm_edge.kernels.mlx_ops.attention import piece_rows
from minicpm_edge.kernels.mlx_ops.kernels import MlxKernels
from minicpm_edge.options import Sampling
from tests.pairs import SHARED, SwingingCosts, inside, needs_shared, random_pair, run_draft, use_costs

FOUR = {"group_size": 64, "bits": 4}
MIXED = FOUR | {"model.layers.1.self_attn.k_proj": {"group_size": 32, "bits": 6}, "model.layers.0.mlp.up_proj": False}


pytestmark = pytest.mark.usefixtures("mlx_kernels")


def native_context(target, draft):
    return Context(*fetch_pair(target, draft, None, HubSettings(), print).build(MlxKernels(), draft_bits=4))


def check_one_round(target, draft, prompt):
    context = native_context(target, draft)
    first = read_alone(context, prompt)
    hidden = run_draft([context], [7], [None])
    block = [7, *mx.argmax(context.draft.heads.lm_head(hidden), axis=-1).tolist()]
    run = run_alone(context, block)
    ours = mx.concatenate([first, run.logits])
    arrays = [ours, hidden, run.logits, run.aux_states, *context.buffers]
    assert {array.dtype for array in arrays} == {mx.bfloat16}
    assert context.draft.fc.bits == context.draft.heads.markov_w2.bits == 4
    theirs = load_model(target)[0](mx.array([prompt + block]))[0, len(prompt) - 1 :].astype(mx.float32)
    assert mx.abs(ours - theirs).max() < 0.03 * mx.abs(theirs).max()


@pytest.mark.parametrize(
    "changes",
    [{}, {"quantization": FOUR}, {"quantization": MIXED}, {"quantization": FOUR, "tie_word_embeddings": True}],
    ids=["bf16", "4-bit", "mixed", "tied"],
)
def test_a_round_stays_16_bit_and_agrees_with_mlx_lm(tmp_path, changes):
    config = narrow_values(**changes)
    assert config["head_dim"] != config["hidden_size"] // config["num_attention_heads"]
    target, draft = write_model(tmp_path / "t", config), write_model(tmp_path / "d", draft_values(config))
    check_one_round(target, draft, list(range(20, 60)))


def test_a_float16_target_keeps_a_bfloat16_draft_from_promoting(tmp_path):
    pair = random_pair(tmp_path, quantization=FOUR)
    arrays = mx.load(str(pair.target / "model.safetensors"))
    halves = {name: a.astype(mx.float16) if a.dtype == mx.bfloat16 else a for name, a in arrays.items()}
    halves["model.norm.weight"] = halves["model.norm.weight"].astype(mx.float32)
    mx.eval(halves)
    mx.save_safetensors(str(pair.target / "model.safetensors"), halves)
    context = native_context(pair.target, pair.draft)
    logits = read_alone(context, [20, 21, 22])
    assert logits.dtype == run_draft([context], [5], [None]).dtype == mx.float16


def test_the_rough_head_picks_candidates_and_the_true_head_scores_them(babbler):
    context = native_context(babbler.target, babbler.draft)
    read_alone(context, [20, 21, 22])
    assert context.draft.heads.rough_head.bits == 4
    hidden, sampler = run_draft([context], [5], [None]), Sampler(MlxKernels(), Sampling(), 0, 320)
    lattice = start_lattices(context.draft, hidden, [decoding_from(context, 5, sampler)])
    exact = context.draft.heads.lm_head(hidden)
    # With no token before, the Markov head adds nothing.
    scores = mx.take_along_axis(exact, mx.array(lattice.candidates), axis=1).astype(mx.float32)
    assert mx.allclose(scores - scores.max(1, keepdims=True), mx.array(lattice.scores[:, -1]), atol=0.03)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=1.0, top_p=0.9, repetition_penalty=1.05)])
@pytest.mark.long
def test_speculation_parts_from_plain_decoding_only_at_a_near_tie(tmp_path, bits, sampling):
    with random_pair(tmp_path, quantization=FOUR | {"bits": bits}).load(precision="native") as engine:
        use_costs(engine, SwingingCosts())
        task = Task(list(range(20, 40)), 60, sampling, seed=3)
        plain, *drafted = (
            engine.generate(task.prompt, max_tokens=60, seed=3, schedule=schedule, **vars(sampling))
            for schedule in ("off", "auto", "fixed")
        )
        for reply in drafted:
            assert len(reply.tokens) == 60
            assert reply.stats.drafted_tokens
            found = inside(
                engine, lambda r, reply=reply: first_difference(r.models.target, task, plain.tokens, reply.tokens)
            )
            assert found is None or found["near_tie"]
        use_costs(engine)
        assert len(engine.generate("x", max_tokens=20, temperature=1, top_p=0.9, acceptance="rejection").tokens) == 20


@needs_shared
@pytest.mark.slow
def test_one_round_at_the_real_shapes(tmp_path):
    real = SHARED / "minicpm5"
    target = write_model(tmp_path / "t", json.loads((real / "4bit" / "config.json").read_text()))
    draft = write_model(tmp_path / "d", json.loads((real / "draft" / "config.json").read_text()))
    shapes = {name: list(array.shape) for name, array in mx.load(str(draft / "model.safetensors")).items()}
    assert shapes == json.loads((real / "draft" / "tensor_shapes.json").read_text())
    check_one_round(target, draft, [0, 20])
    for name in ("4bit/tokenizer_config.json", "bf16/chat_template.jinja", "bf16/generation_config.json"):
        shutil.copyfile(real / name, target / name.split("/")[1])
    with Engine.load(target, draft=draft, precision="native") as engine:
        assert engine.info.can_think
        assert engine.info.can_call_tools
        reply = engine.generate([0, 20], max_tokens=3, schedule="fixed")
    assert len(reply.tokens) == 3
    assert reply.stats.drafted_tokens


def test_unpacking_for_a_long_prompt_gives_the_same_logits(tmp_path):
    pair, found = random_pair(tmp_path, quantization=FOUR), []
    for unpacks in (False, True):
        context = native_context(pair.target, pair.draft)
        context.target.kernels.wide.unpacking_pays = lambda matrix, rows, unpacks=unpacks: unpacks
        found.append(read_alone(context, [20 + n % 9 for n in range(130)]))
    assert found[1].dtype == mx.bfloat16
    assert mx.abs(found[0] - found[1]).max() < 0.03 * mx.abs(found[0]).max()


def test_short_and_long_chains_attend_in_the_pieces_that_metal_fuses():
    cases = [(8, 127), (8, 128), (16, 2047), (16, 2048), (32, 16384)]
    assert [piece_rows(rows, keys) for rows, keys in cases] == [4, 8, 16, 8, 32]
