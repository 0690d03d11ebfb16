"""minicpm-edge service"""

import json
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from typing import IO, Any

import click

from minicpm_edge import Error, ServiceError
from minicpm_edge.api.remote.address import is_our_build, service_folder
from minicpm_edge.cli.commands.serve import COMMON_SERVER_FLAGS, server_flags, without_aliases
from minicpm_edge.cli.console import LoadDisplay, printable, say
from minicpm_edge.cli.help import HelpfulCommand
from minicpm_edge.cli.settings import Settings, with_whole_paths
from minicpm_edge.files.sizes import human_size

# The exit code that `systemctl status` uses.
_NOT_RUNNING = 3
_CHANGED = ", as it was before its files changed. `service start` loads them again"


@click.group()
def service() -> None:
    """Keep one model loaded for every terminal, script and app."""


def _flags(given: dict[str, Any]) -> dict[str, Any]:
    """The flags, with absolute paths. They and config.toml are checked now, so that errors show in this terminal."""
    return with_whole_paths(Settings(without_aliases(given)).flags)


def _were_typed(flags: dict[str, Any]) -> bool:
    """A key that is exported for other commands does not replace the flags that the service has."""
    exported = click.get_current_context().get_parameter_source("api_key") is click.core.ParameterSource.ENVIRONMENT
    return bool(flags.keys() - ({"api_key"} if exported else set()))


def _describe(status: dict[str, Any]) -> str:
    from minicpm_edge.service import login, process

    step, memory, requests = status["progress"], status["memory"], status["requests"]
    state = status["state"] + (f", {step['done'] / max(step['total'], 1):.0%}" if step else "")
    lines = {
        "Model": status["model"] + (_CHANGED if status.get("files_changed") else ""),
        "State": state + (f", and unloads in {status['unloads_in']:.0f} s" if status["unloads_in"] else ""),
        "Memory": memory and f"{human_size(memory['weights'])} of weights, {human_size(memory['caches'])} of caches",
        "Requests": ", ".join(f"{count} {state}" for state, count in requests.items()),
        "Address": status["url"] or "none: only your own commands and apps can use it. --port opens one",
        "Version": status["version"]
        + ("" if is_our_build(status["version"]) else ". `service start` replaces it with this one"),
        "Process": f"{status['process']}{', and starts at login' if login.is_installed() else ''}",
        "Log": process.log_path(),
    }
    return printable("\n".join(f"{name:9} {value}" for name, value in lines.items() if value))


def _await_start(begin: Callable[[], Callable[[], bool] | None]) -> None:
    """`begin` starts the service, and returns a function that says whether it has failed.

    A lock keeps two terminals from doing this at once.
    """
    from filelock import FileLock

    from minicpm_edge.api.remote.session import RemoteSession
    from minicpm_edge.service import process

    process.prepare_folders()
    with FileLock(service_folder() / "starting"):
        process.failure_path().unlink(missing_ok=True)
        if has_ended := begin():
            process.wait_for_answer(has_ended)
    try:
        with closing(LoadDisplay()) as display:
            RemoteSession(report=display).close()
    except ServiceError:
        process.wait_for_end()
        failure = process.failure_path()
        why = failure.read_text("utf-8") if failure.exists() else "`minicpm-edge service logs` may say why."
        raise ServiceError(f"The service could not start. {why}") from None
    except KeyboardInterrupt:
        say("The service is still starting. `minicpm-edge service stop` ends it.")
        raise
    if status := process.status():
        click.echo(_describe(status))


@service.command(
    cls=HelpfulCommand,
    examples=["minicpm-edge service start", "minicpm-edge service start --model demo --port 30000"],
    common=COMMON_SERVER_FLAGS,
)
@server_flags
def start(**given: Any) -> None:
    """Start the service in the background. It opens a port only if you give --port."""
    from minicpm_edge.service import login, process

    flags = _flags(given)

    def begin() -> Callable[[], bool] | None:
        if process.running_process():
            process.wait_for_answer(lambda: not process.running_process())
        status = process.status()
        before = status["flags"] if status else login.installed_flags()
        wanted = json.loads(json.dumps(flags if _were_typed(flags) else before | flags))
        if status and is_our_build(status["version"]):
            # An exported key changes nothing for a service that has no port.
            if wanted != before and (_were_typed(flags) or status["url"]):
                raise ServiceError("The service is running with other flags. Run `minicpm-edge service stop` first.")
            if not status["files_changed"]:
                say("The service is already running.")
                return None
        if status:
            why = "Its model's files have changed" if is_our_build(status["version"]) else "It is another version"
            if status["requests"]["running"]:
                raise ServiceError(
                    f"The service is answering a request. {why}. Wait, or run `minicpm-edge service stop`."
                )
            say(f"Replacing the service. {why}.")
            process.stop()
        child = process.spawn(login.as_stored(wanted))
        return lambda: child.poll() is not None

    _await_start(begin)


@service.command()
def stop() -> None:
    """Stop the service. Replies that it is writing end with an error."""
    from minicpm_edge.service import process

    click.echo("The service has stopped." if process.stop() else "No service is running.")


@service.command()
@click.option("--json", "as_json", is_flag=True, help="Print it as one JSON object.")
def status(as_json: bool) -> int:
    """Show its model, memory, requests, address and version. The exit code is 3 if none is running."""
    from minicpm_edge.service import process

    found = process.status()
    if as_json:
        click.echo(
            json.dumps({name: value for name, value in (found or {"state": "stopped"}).items() if name != "flags"})
        )
    else:
        click.echo(_describe(found) if found else "No service is running. Start one with `minicpm-edge service start`.")
    return 0 if found else _NOT_RUNNING


@service.command()
@click.option("--lines", "-n", type=click.IntRange(0), default=50, show_default=True, help="Print this many lines.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing new lines.")
def logs(lines: int, follow: bool) -> None:
    """Print the end of its log."""
    from minicpm_edge.service.process import log_path

    if not log_path().exists():
        say("There is no log yet. `minicpm-edge service start` begins one.")
        return
    with open(log_path(), "rb") as log:
        click.echo(printable(b"".join(deque(log, lines)).decode(errors="replace")), nl=False)
        while follow:
            time.sleep(0.2)
            if os.fstat(log.fileno()).st_size < log.tell():  # It has been rotated.
                log.seek(0)
            click.echo(printable(log.read().decode(errors="replace")), nl=False)


@service.command(cls=HelpfulCommand, examples=["minicpm-edge service install"], common=COMMON_SERVER_FLAGS)
@server_flags
def install(**given: Any) -> None:
    """Start the service now and at every login."""
    from minicpm_edge.service import login, process

    flags = _flags(given)
    Settings(flags).fetch()  # It is done here, where the user can see an error or a download's progress.

    def begin() -> Callable[[], bool]:
        say(f"Wrote {login.install(flags)}.")
        return process.failure_path().exists

    _await_start(begin)


@service.command()
def uninstall() -> None:
    """Stop the service, and no longer start it at login."""
    from minicpm_edge.service import login, process

    if login.uninstall():
        process.stop()
        click.echo("The service has stopped, and no longer starts at login.")
    else:
        click.echo("The service is not installed.")


@service.command(hidden=True)
@click.argument("stored", type=click.File())
def main(stored: IO[str]) -> None:
    """The process itself. After an error of ours it exits with 0, or launchd and systemd would restart it for ever."""
    from minicpm_edge.cli.serving import run_server
    from minicpm_edge.service import login, process

    with process.as_the_service() as listener:
        try:
            flags = login.from_stored(stored.read(), stored.name)
            run_server(Settings(flags), listener, flags=flags) if listener else say("Another service is running.")
        except (Error, OSError) as error:
            say(f"Error: {error}")
            process.failure_path().write_text(str(error), "utf-8", errors="replace")
            if isinstance(error, OSError):  # This may be temporary, so launchd or systemd should try again.
                raise click.exceptions.Exit(1) from None
