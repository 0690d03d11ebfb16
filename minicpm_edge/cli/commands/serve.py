"""minicpm-edge serve"""

import json
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import click

from minicpm_edge import Error
from minicpm_edge.cli.background import BackgroundLoad
from minicpm_edge.cli.console import say
from minicpm_edge.cli.flags import Command, flags
from minicpm_edge.cli.history import History
from minicpm_edge.cli.settings import Settings
from minicpm_edge.options import HISTORY, LOADING, REQUEST, SYSTEM

# SGLang's flags: those that are ours by another name, those with only one value here, and those that change nothing.
_ALIASES = {
    "--model-path": ("model", str),
    "--speculative-draft-model-path": ("draft", str),
    "--context-length": ("max_context", int),
    "--max-running-requests": ("max_concurrent", int),
}
_ONE_VALUE = {
    "--speculative-algorithm": ("DSPARK",),
    "--speculative-dspark-block-size": ("7",),
    "--tp": ("1",),
    "--tp-size": ("1",),
    "--tool-call-parser": ("minicpm5", "auto"),
}
_IGNORED = ("--reasoning-parser", "--dtype", "--mem-fraction-static", "--cuda-graph-max-bs")


def _sglang_flags(command: Command) -> Command:
    unseen: dict[str, Any] = {"hidden": True, "expose_value": False}
    options: list[Callable[[Command], Command]] = [
        *(click.option(flag, f"sglang_{name}", type=kind, hidden=True) for flag, (name, kind) in _ALIASES.items()),
        *(
            click.option(flag, type=click.Choice(values, case_sensitive=False), **unseen)
            for flag, values in _ONE_VALUE.items()
        ),
        *(click.option(flag, **unseen) for flag in _IGNORED),
        click.option("--trust-remote-code", is_flag=True, **unseen),
    ]
    for option in options:
        command = option(command)
    return command


def _example(url: str, keyed: bool) -> str:
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}]})
    key = ' -H "Authorization: Bearer $MINICPM_EDGE_API_KEY"' * keyed
    return f"curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} -d '{body}'"


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=30000, show_default=True, help="0 takes any that is free."
)
@click.option(
    "--api-key",
    envvar="MINICPM_EDGE_API_KEY",
    show_envvar=True,
    help="Require this key. Beyond loopback, one is needed.",
)
@click.option("--allow-origin", "origins", multiple=True, help="Let web pages from this origin in. May be repeated.")
@click.option("--served-model-name", help="The id in /v1/models.")
@click.option(
    "--max-queue",
    "--max-queued-requests",
    type=click.IntRange(0),
    default=64,
    show_default=True,
    help="Requests that may wait.",
)
@click.option(
    "--idle-unload", type=click.FloatRange(0, 1e9), metavar="SECONDS", help="Give the memory back when idle this long."
)
@flags(HISTORY, SYSTEM, REQUEST, LOADING, without=("raw", "trace"))
@_sglang_flags
def serve(
    host: str,
    port: int,
    api_key: str | None,
    origins: tuple[str, ...],
    served_model_name: str | None,
    max_queue: int,
    idle_unload: float | None,
    **given: Any,
) -> None:
    """Serve OpenAI's and Anthropic's APIs. It takes SGLang's flags too, and asking flags set the defaults."""
    from minicpm_edge.server.listening import Server, listen
    from minicpm_edge.server.service import Service

    for flag, (name, _) in _ALIASES.items():
        if (value := given.pop(f"sglang_{name}")) is not None:
            given[name] = LOADING[name].rule.check(flag, value)
    settings = Settings(given)
    settings.loading["prompt_cache"] = History().cache_for(settings, serving=True)
    settings.request.pop("raw", None)
    capacity = max_queue + settings.loading.get("max_concurrent", LOADING["max_concurrent"].default)
    service = Service(settings.request, settings.system, served_model_name, capacity, idle_unload, say)
    failures: list[BaseException] = []
    with ExitStack() as stack:
        server = Server(stack.enter_context(listen(host, port)), service, origins, api_key)
        load = stack.enter_context(closing(BackgroundLoad(settings.loading)))

        def loaded() -> None:
            try:
                load.engine.count_tokens("", **settings.request)  # A default that is wrong would fail every request.
            except (Error, OSError) as error:
                failures.append(error)
                server.should_exit = True
                return
            server.ready(load.engine)
            click.echo(f"Serving on {server.url}. Try:\n  {_example(server.url, bool(api_key))}")

        load.when_done(loaded)
        # uvicorn raises the signal again as it ends, and the prompt cache must be whole before the process does.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        server.serve_until_stopped()
    if failures:
        raise failures[0]
