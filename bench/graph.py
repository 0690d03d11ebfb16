"""Counts from the lazy graph that a decoding loop builds. Nothing is evaluated, so any model size will do."""

import itertools
import json
import math
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from statistics import median
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from minicpm_edge.kernels.matrix import arrays_in

_PRODUCTS = ("Matmul", "QuantizedMatmul", "AddMM")
_SORTS = ("Sort", "ArgSort", "Partition", "ArgPartition")
# These share their input's memory, or write a few rows of it in place. `Depends` stands in for an `mx.fast` call.
_VIEWS = (
    "Slice",
    "SliceUpdate",
    "Split",
    "Reshape",
    "Flatten",
    "Unflatten",
    "Transpose",
    "Broadcast",
    "ExpandDims",
    "Squeeze",
    "Depends",
)
# Stand-in weights are the only squares in a graph, since norms are replaced.
_WEIGHT = "Square"
# Made-up scores lie so far apart that a draft is sure of its whole chain.
_SPREAD = 1000
_WARM_ROUNDS, _COUNTED_ROUNDS, _TIMED_ROUNDS = 2, 8, 24

# Runs a loop from a cold start, and calls its argument after each round.
RoundRunner = Callable[[Callable[[], None]], object]


@dataclass(frozen=True)
class RoundCount:
    weight_bytes: float
    nodes: float
    waits: float
    vocabulary_sorts: float  # rows sorted
    cache_bytes: float  # that attention reads
    written_bytes: float  # by all other nodes, copies included
    python_seconds: float


class _EnoughError(Exception):
    pass


def _arrays(tree: Any) -> list[mx.array]:
    return arrays_in(list(dict(tree_flatten([tree])).values()))


class FakeDevice:
    """Stands in for the device: it notes what is asked for, and answers every read with made-up values."""

    def __init__(self) -> None:
        self.asked: list[mx.array] = []
        self.waits = 0
        self._places: dict[int, int] = {}
        self._pieces: dict[int, mx.array] = {}  # of rows
        self._counting = False  # False while timing, when a copy costs Python nothing
        self._ready = -1
        self._serial = itertools.count(1)
        self._made_up: dict[tuple[Any, ...], np.ndarray] = {}

    def reset(self) -> None:
        self.asked, self.waits, self._places, self._pieces, self._ready = [], 0, {}, {}, -1

    def _start(self, *trees: Any) -> None:
        for array in _arrays(trees):
            self._places.setdefault(id(array), len(self.asked))
            self.asked.append(array)

    def _wait(self, *trees: Any) -> None:
        self._start(trees)
        # The device works in order, so what was started before something that has been waited for is ready too.
        last = max((self._places[id(array)] for array in _arrays(trees)), default=-1)
        self.waits += last > self._ready
        self._ready = max(self._ready, last)

    def _read(self, array: mx.array) -> np.ndarray:
        self._wait(array)
        if not mx.issubdtype(array.dtype, mx.floating):
            return np.zeros(array.shape, int)
        key = array.shape
        if key not in self._made_up:
            scores = np.random.default_rng(0).normal(_SPREAD, _SPREAD, array.shape).astype(np.float32)
            # Those of a lattice go up to 0.
            self._made_up[key] = scores - scores.max(-1, keepdims=True) if array.ndim == 3 else scores
        return self._made_up[key]

    def _load(self, path: Any, **_: Any) -> dict[str, mx.array]:
        with open(path, "rb") as file:
            header = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
        dtypes = {"BF16": mx.bfloat16, "U32": mx.uint32}
        # Each has a value of its own, or the exporter would merge equal ones, and their products with them.
        return {
            name: mx.square(mx.full(entry["shape"], mx.array(next(self._serial)).astype(dtypes[entry["dtype"]])))
            for name, entry in header.items()
        }

    def _is_copied(self, first: mx.array, named: dict[str, Any]) -> bool:
        """On Metal, RoPE copies rows that are a slice, and attention a piece of the queries."""
        if "offset" in named:
            return first.shape[0] > 1 and getattr(named["offset"], "ndim", 0) == 1
        return "scale" in named and id(first) in self._pieces

    @contextmanager
    def installed(self) -> Iterator[None]:
        def one_node(first: mx.array, *others: Any, **named: Any) -> Any:
            # On the CPU an `mx.fast` call expands into dozens of nodes. On Metal it is one.
            # This is timed along with the loop, so it must cost about what that call would.
            if self._counting and self._is_copied(first, named):
                first = mx.negative(first)
            return mx.depends(first, [given for given in (*others, *named.values()) if isinstance(given, mx.array)])

        def noting_pieces(array: mx.array, cuts: Any, axis: int = 0) -> list[mx.array]:
            pieces = split(array, cuts, axis)
            if self._counting and axis == 2:
                self._pieces.update({id(piece): piece for piece in pieces})
            return list(pieces)

        asarray, split = np.asarray, mx.split
        replacements: list[tuple[Any, str, Any]] = [
            (mx, "eval", self._wait),
            (mx, "async_eval", self._start),
            (mx, "load", self._load),
            (mx, "split", noting_pieces),
            (mx.array, "tolist", lambda array: self._read(array).tolist()),
            (mx.array, "item", lambda array: self._read(array).item()),
            (np, "asarray", lambda a, *r, **k: self._read(a) if isinstance(a, mx.array) else asarray(a, *r, **k)),
            *((mx.fast, name, one_node) for name in ("rms_norm", "rope", "scaled_dot_product_attention")),
        ]
        with ExitStack() as stack:
            for owner, name, replacement in replacements:
                stack.enter_context(mock.patch.object(owner, name, replacement))
            yield

    def _run(self, loop: RoundRunner, rounds: int) -> list[float]:
        self.reset()
        moments: list[float] = []

        def after_round() -> None:
            moments.append(time.perf_counter())
            if len(moments) == rounds:
                raise _EnoughError

        with suppress(_EnoughError):
            loop(after_round)
        return moments

    def _totals(self, load: Callable[[], RoundRunner], rounds: int, vocab_size: int) -> np.ndarray:
        self._run(load(), rounds)  # Loaded anew, since a graph can be exported only once.
        events: list[dict[str, Any]] = []
        mx.export_function(events.append, lambda: self.asked)
        weights: set[str] = set()
        read = nodes = sorts = attended = written = 0
        for node in (event for event in events if event["type"] == "primitive"):
            of_weights = [value for value in node["inputs"] if value[0] in weights]
            if node["name"] == _WEIGHT or (of_weights and len(of_weights) == len(node["inputs"])):
                weights.update(value[0] for value in node["outputs"])
            elif node["name"] in _PRODUCTS:
                read += _bytes(of_weights)
            elif node["name"] == "Gather" and of_weights:
                read += _bytes(node["outputs"])
            if node["name"] in _SORTS and node["inputs"][0][1][-1] == vocab_size:
                sorts += math.prod(node["inputs"][0][1][:-1])
            if node["name"] == "Depends":
                attended += _bytes([value for value in node["inputs"][1:] if len(value[1]) == 4])
            written += 0 if node["name"] in _VIEWS else _bytes(node["outputs"])
            nodes += 1
        return np.array([read, nodes, self.waits, sorts, attended, written])

    def count_round(self, load: Callable[[], RoundRunner], vocab_size: int) -> RoundCount:
        """The difference between a longer run and a shorter one leaves out loading and the prefill."""
        mx.disable_compile()
        self._counting = True
        short, long = (self._totals(load, _WARM_ROUNDS + more, vocab_size) for more in (0, _COUNTED_ROUNDS))
        mx.enable_compile()
        self._counting = False
        seconds = median(np.diff(self._run(load(), _TIMED_ROUNDS)))
        weight_bytes, nodes, waits, sorts, attended, written = ((long - short) / _COUNTED_ROUNDS).tolist()
        return RoundCount(weight_bytes, nodes, waits, sorts, attended, written, float(seconds))


def _bytes(values: list[tuple[str, tuple[int, ...], mx.Dtype]]) -> int:
    return sum(math.prod(shape) * dtype.size for _, shape, dtype in values)
