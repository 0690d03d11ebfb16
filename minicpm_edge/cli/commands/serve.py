"""minicpm-edge serve"""

import os
from collections.abc import Callable
from typing import Any

import click

from minicpm_edge.cli.flags import Decorated, flags
from minicpm_edge.cli.help import HelpfulCommand
from minicpm_edge.cli.settings import Settings
from minicpm_edge.options import HISTORY, LOADING, REQUEST, SERVING, SYSTEM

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
COMMON_SERVER_FLAGS = ["model", "port", "host", "api_key", "allow_origin", "max_context", "idle_unload", "log_prompts"]
_IGNORED = ("--reasoning-parser", "--dtype", "--mem-fraction-static", "--cuda-graph-max-bs")


def _sglang_flags(command: Decorated) -> Decorated:
    unseen: dict[str, Any] = {"hidden": True, "expose_value": False}
    options: list[Callable[[Decorated], Decorated]] = [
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


def server_flags(command: Decorated) -> Decorated:
    return flags(SERVING, HISTORY, SYSTEM, REQUEST, LOADING, without=("raw", "trace"))(_sglang_flags(command))


def without_aliases(given: dict[str, Any]) -> dict[str, Any]:
    for flag, (name, _) in _ALIASES.items():
        if (value := given.pop(f"sglang_{name}")) is not None:
            given[name] = LOADING[name].rule.check(flag, value)
    return given


@click.command(
    cls=HelpfulCommand,
    examples=["minicpm-edge serve", "minicpm-edge serve --model demo --port 8080"],
    common=COMMON_SERVER_FLAGS,
)
@click.option("--exit-with-parent", is_flag=True, help="Exit when the process that started it does.")
@server_flags
def serve(exit_with_parent: bool, **given: Any) -> None:
    """Serve the OpenAI, Anthropic and Ollama APIs over HTTP.

    Flags such as --temperature set the defaults of requests. SGLang's flags work too.
    """
    parent = os.getppid()
    from minicpm_edge.cli.serving import run_server

    run_server(Settings(without_aliases(given)), parent=parent if exit_with_parent else None)
