"""Real, narrow model folders: ones with random weights, and ones whose weights speak a script."""

import json
import os
import shutil
import threading
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from bench.synthetic import (
    CONTROL_TOKENS,
    FIRST_EXTRA_ID,
    byte_tokenizer,
    draft_values,
    narrow_values,
    random_fill,
    write_model,
)
from minicpm_edge import Engine, Round
from minicpm_edge.decoding.loop import Loop
from minicpm_edge.decoding.passes import draft_segments
from minicpm_edge.decoding.planning.costs import Costs
from minicpm_edge.decoding.planning.planner import Planner
from minicpm_edge.runtime.generation import Generation
from minicpm_edge.runtime.threads import MLX_THREAD, TEXT_THREAD

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
SHARED = Path(os.environ.get("MINICPM_EDGE_REFERENCE", ROOT.parent / "shared"))
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the reference files are absent; see docs/development.md")
# A GPU sums in another order than the reference did, and a hosted runner's is paravirtual.
FLOAT32_TOLERANCE = 1e-4 if mx.default_device() == mx.cpu else 2e-3
END = CONTROL_TOKENS.index("<|im_end|>")
LETTERS = byte_tokenizer().encode("abcdefgh ").ids


@dataclass
class Folders:
    target: Path
    draft: Path

    def load(self, **options):
        return Engine.load(self.target, **{"draft": self.draft, "precision": "float32"} | options)

    @property
    def flags(self):
        return ["--model", str(self.target), "--draft", str(self.draft)]

    def copy(self, folder):
        return Folders(shutil.copytree(self.target, folder / "target"), shutil.copytree(self.draft, folder / "draft"))


def session_of(engine):
    """The one that runs the model, on whichever side of the socket."""
    return getattr(engine, "hosted", engine)._session


def inside(engine, look):
    """Look at an engine's runtime from the MLX thread, once its queue is empty."""
    return session_of(engine).inside(look)


def empty_caches(engine):
    session_of(engine).drop(lambda owner: True)


def run_draft(contexts, anchors, windows):
    return contexts[0].draft(anchors, draft_segments(contexts, windows))


def edit_json(path, **changes):
    """None removes a key."""
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not None}))


def _write(folder, config, target_fill, draft_fill, **draft_changes):
    target = write_model(folder / "target", config, target_fill)
    shutil.copy(DATA / "template.jinja", target / "chat_template.jinja")
    return Folders(target, write_model(folder / "draft", draft_values(config, **draft_changes), draft_fill))


def random_pair(folder, **changes):
    """It writes only nine letters, never ends, and depends on all its context. Its draft is often right by luck."""
    config, plain = narrow_values(**changes), random_fill(1)

    def target_fill(name, shape):
        weights = np.array(plain(name, shape))
        # The first feature is the same for every token, and the head uses it to rule out all but the letters.
        if name == "model.embed_tokens.weight":
            weights[:, 0] = 3
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            weights[0] = 0
        elif name.endswith("q_proj.weight"):
            weights *= 4
        elif name.endswith("layernorm.weight"):
            weights[0] = 0
        elif name == "lm_head.weight":
            weights *= 1.5
            weights[:, 0] = -12
            weights[LETTERS, 0] = 0
        return mx.array(weights)

    def draft_fill(name, shape):
        weights = np.array(plain("draft." + name, shape))
        if name == "markov_head.markov_w1.weight":
            weights[:, 0] = 1
        elif name == "markov_head.markov_w2.weight":
            weights[:, 0] = -40
            weights[LETTERS, 0] = 0
        elif name == "norm.weight":
            weights *= 0.3
            weights[0] = 0
        return mx.array(weights)

    return _write(folder, config, target_fill, draft_fill)


def scripted_pair(folder, script, *, draft="right", cycle_from=None, after=None, has_marker=True):
    """A pair that answers every prompt with `script`, one token for each of its pieces, and then ends its turn.

    `after` is (control token, script): what to say instead when that token is in the context. With `cycle_from`, the
    script goes round for ever from that piece, unless a penalty of more than 1.11 lets the end of turn win.

    A control token can be spoken only once. So a script of several calls needs a model that `has_marker` for none.
    """
    pieces, scripts = [], []
    for spoken in [script, *after[1:]] if after else [script]:
        ids = []
        for piece in spoken:
            if piece in CONTROL_TOKENS and all(CONTROL_TOKENS.index(piece) not in s for s in [ids, *scripts]):
                ids.append(CONTROL_TOKENS.index(piece))
            else:
                ids.append(FIRST_EXTRA_ID + len(pieces))
                pieces.append(piece if isinstance(piece, bytes) else piece.encode())
        scripts.append(ids)
    size = -(-(FIRST_EXTRA_ID + len(pieces) + 2) // 64) * 64
    flag, wrong = size - 1, size - 2
    # An embedding is one-hot and the layers add nothing, so the head is a table from a token to the next.
    table = np.zeros((size, size), np.float32)
    table[scripts[0][0], :FIRST_EXTRA_ID] = 4
    for ids in scripts:
        last = ids[cycle_from] if ids is scripts[0] and cycle_from is not None else END
        for before, following in pairwise([*ids, last]):
            table[END, before] = 900
            table[following, before] = 1000
    if after:
        table[scripts[1][0], flag] = 100

    def target_fill(name, shape):
        weights = np.ones(shape, np.float32) if len(shape) == 1 else np.zeros(shape, np.float32)
        if name in ("model.embed_tokens.weight", "lm_head.weight"):
            weights = table if name == "lm_head.weight" else np.eye(size, dtype=np.float32)
        elif after and name == "model.layers.0.self_attn.v_proj.weight":
            # Even attention carries the token's share of the context into the flag.
            weights[0, CONTROL_TOKENS.index(after[0])] = 1
        elif after and name == "model.layers.0.self_attn.o_proj.weight":
            weights[flag, 0] = 4
        return mx.array(weights)

    def draft_fill(name, shape):
        weights = np.zeros(shape, np.float32)
        if name == "markov_head.markov_w1.weight":
            weights = np.eye(size, dtype=np.float32)
        elif name == "markov_head.markov_w2.weight" and draft == "right":
            weights = table
        elif name == "markov_head.markov_w2.weight":
            weights[:FIRST_EXTRA_ID] = 10
            weights[END], weights[wrong] = 0, 30
        elif name == "confidence_head.proj.bias":
            weights += 4
        return mx.array(weights)

    config = narrow_values(vocab_size=size, hidden_size=size, num_hidden_layers=2, num_attention_heads=2)
    folders = _write(folder, config, target_fill, draft_fill, markov_rank=size)
    tokenizer = byte_tokenizer(pieces).to_str()
    (folders.target / "tokenizer.json").write_text(
        tokenizer if has_marker else tokenizer.replace('"<function"', '"<f>"')
    )
    return folders


def marked(call):
    """The pieces of a true call, which starts with the marker token."""
    return ["<function", call.removeprefix("<function")]


def words(count):
    return [f"w{index} " for index in range(count)]


def use_costs(engine, costs=None):
    """Give the engine a new, real planner that takes these for the machine's costs."""
    inside(engine, lambda scheduler: setattr(scheduler, "loop", Loop(Planner(costs))))


class SteadyCosts(Costs):
    """A machine on which rows are cheap, in place of timings that would differ from run to run."""

    step_seconds, plain_step_is_stale = 0.01, False

    def __init__(self, a_row=0.06, a_draft=0.1):
        super().__init__()
        self.a_row, self.a_draft = a_row, a_draft

    def passes(self, rows, shape, explore=False):
        return [1 + self.a_row * (width / shape.sequences - 1) for width in rows]

    def has_timed(self, rows):
        return True

    def draft(self, length, drafts):
        return self.a_draft if drafts else 0


class SwingingCosts(SteadyCosts):
    """Rows are free for a while and then costly, so the planner drafts, looks up, backs off and runs ahead in turn."""

    def __init__(self):
        super().__init__(a_row=0, a_draft=0)
        self.timed = 0

    def observe_pass(self, rows, shape, seconds):
        self.timed += 1
        costly = self.plain_step_is_stale = self.timed % 12 > 8
        self.a_row, self.a_draft = (3, 1.5) if costly else (0, 0)


def traced(engine, prompt, **options):
    """The reply, and its rounds."""
    events = list(engine.stream(prompt, trace=True, **options))
    return events[-1].reply, [event for event in events if isinstance(event, Round)]


def after_each_round(monkeypatch, hook):
    """`hook` runs on the MLX thread."""
    record = Generation.record
    monkeypatch.setattr(Generation, "record", lambda *arguments: (record(*arguments), hook()))


def at_once(engine, asks):
    gate = threading.Event()
    MLX_THREAD.post(gate.wait)
    streams = [engine.stream(prompt, **options) for prompt, options in asks]
    TEXT_THREAD.call(gate.set)
    return streams
