"""The server against the API and against `mlx_lm.server`."""

import http.client
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, cast

import click
import mlx.core as mx
import numpy as np

from bench.common import load_session, out_flag, publish
from minicpm_edge import Engine, Text
from minicpm_edge.benchmark.arms import in_rotating_order
from minicpm_edge.benchmark.llama_cpp import ask, free_port, wait_until_healthy
from minicpm_edge.benchmark.machine import peer_precision
from minicpm_edge.benchmark.statistics import estimate
from minicpm_edge.benchmark.tables import ResultTable, shown
from minicpm_edge.benchmark.workloads import built_in, filler
from minicpm_edge.runtime.session import LocalSession

_CASES = ("http", "speed")
_CHAT = "/v1/chat/completions"
_OURS = [sys.executable, "-m", "minicpm_edge", "serve", "--no-history"]
# With the same BLAS as ours.
_THEIRS = [sys.executable, "-c", "import minicpm_edge, mlx_lm.server; mlx_lm.server.main()"]
_TURNS, _SYSTEM_TOKENS, _REPLY_TOKENS = 5, 1000, 32


@contextmanager
def _running(command: list[Any]) -> Iterator[str]:
    port = free_port()
    with subprocess.Popen(
        [*map(str, command), "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            wait_until_healthy(f"http://127.0.0.1:{port}", process, "A server")
            yield f"127.0.0.1:{port}"
        finally:
            process.terminate()


@contextmanager
def _posted(address: str, path: str, body: dict[str, Any]) -> Iterator[http.client.HTTPConnection]:
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        yield connection


def _through_http(model: str, draft: str, repeats: int) -> ResultTable:
    """With the draft off, which sends the most events and does the same work on both sides."""
    options: dict[str, Any] = {"max_tokens": _REPLY_TOKENS, "temperature": 0, "schedule": "off"}

    def direct(messages: Any) -> list[float]:
        return [perf_counter() for event in Engine(session).stream(messages, **options) if isinstance(event, Text)]

    def served(messages: Any) -> list[float]:
        with _posted(address, _CHAT, {"messages": messages, "stream": True} | options) as connection:
            return [perf_counter() for line in connection.getresponse() if b'{"content"' in line]

    ratios = []
    with (
        load_session(model, draft, None) as session,
        _running([*_OURS, "--model", model, "--draft", draft]) as address,
    ):
        for trial, prompt in enumerate(built_in() * 2 * repeats):
            moments = {
                name: arm(prompt.messages)
                for name, arm in in_rotating_order({"direct": direct, "served": served}, trial)
            }
            seconds = {name: own[-1] - own[0] for name, own in moments.items()}
            ratios.append(seconds["direct"] / seconds["served"])
    row = [f"decode speed, over the API's ({len(ratios)} replies)", shown(estimate(ratios), 2, unit="x")]
    return ResultTable("Through HTTP", ["what", "figure"], [row])


def _conversations(address: str, system: str, clients: int) -> np.ndarray:
    """The seconds until all have had their first reply, and their last."""

    def converse(client: int) -> tuple[float, float]:
        messages, moments = [{"role": "system", "content": system}], []
        for prompt in (built_in() * 2)[2 * client :][:_TURNS]:
            messages += prompt.messages
            answer = ask(
                f"http://{address}{_CHAT}", {"messages": messages, "max_tokens": _REPLY_TOKENS, "temperature": 0}
            )
            messages.append({"role": "assistant", "content": answer["choices"][0]["message"].get("content") or ""})
            moments.append(perf_counter() - began)
        return moments[0], moments[-1]

    began = perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        return np.array(np.max(list(threads.map(converse, range(clients))), axis=0))


def _same_weights(session: LocalSession, scratch: Path) -> Path:
    """mlx-lm's server runs a model as it is stored."""
    if peer_precision(session) == "native":
        return session.pair.target.folder
    folder = shutil.copytree(
        session.pair.target.folder, scratch / "float32", ignore=shutil.ignore_patterns("*.safetensors")
    )
    for shard in session.pair.target.shards:
        arrays = cast(dict[str, mx.array], mx.load(str(shard), format="safetensors"))
        mx.save_safetensors(
            str(folder / shard.name),
            {k: a if a.dtype == mx.uint32 else a.astype(mx.float32) for k, a in arrays.items()},
        )
    return folder


def _speeds(model: str, draft: str, repeats: int, scratch: Path) -> ResultTable:
    with (
        load_session(model, draft, None) as session,
        _running([*_OURS, "--model", model, "--draft", draft]) as ours,
        _running([*_THEIRS, "--model", _same_weights(session, scratch)]) as theirs,
    ):
        ask(f"http://{theirs}{_CHAT}", {"messages": built_in()[2].messages, "max_tokens": 8})
        rows, tokenizer = [], session.prompter.tokenizer
        for clients in (1, 4):
            seconds = {ours: np.zeros(2), theirs: np.zeros(2)}
            for trial in range(repeats):
                system = tokenizer.decode(
                    tokenizer.encode(f"{clients}{trial}. {filler(_SYSTEM_TOKENS)}")[:_SYSTEM_TOKENS]
                )
                for address, _ in in_rotating_order(seconds, trial + clients):
                    seconds[address] += _conversations(address, system, clients) / repeats
            for turns, own, other in zip((1, _TURNS), seconds[ours], seconds[theirs], strict=True):
                figure = f"{other / own:.2f}x ({own:.1f} s against {other:.1f})"
                rows.append([f"{clients} at once to the end of turn {turns}, over mlx_lm.server", figure])
    return ResultTable("The server's speed", ["what", "figure"], rows)


@click.command()
@click.option("--model", default="8bit", show_default=True)
@click.option("--draft", default="auto", show_default=True)
@click.option("--repeats", type=click.IntRange(1), default=2, show_default=True)
@click.option("--case", "wanted", type=click.Choice(_CASES), multiple=True, default=_CASES)
@out_flag
def serving(model: str, draft: str, repeats: int, wanted: tuple[str, ...], out: Path | None) -> None:
    """Compare the server with the API, and with mlx_lm.server."""
    cases: dict[str, Callable[[Path], ResultTable]] = {
        "http": lambda _: _through_http(model, draft, repeats),
        "speed": partial(_speeds, model, draft, repeats),
    }
    with tempfile.TemporaryDirectory() as scratch:
        publish("serving", [cases[name](Path(scratch)) for name in wanted], out)
