"""minicpm-edge doctor"""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from minicpm_edge import Error
from minicpm_edge.cli.console import in_flags, printable
from minicpm_edge.cli.flags import flags
from minicpm_edge.cli.help import HelpfulCommand
from minicpm_edge.cli.settings import Settings
from minicpm_edge.options import LOADING

if TYPE_CHECKING:
    from minicpm_edge.doctor.findings import Finding

_PATH = re.compile(r"(?<![\w:/.])(?:~|\.\.?)?/(?:[^\s/'\"]+/)+")


def _examine(settings: Settings, report: dict[str, Any]) -> Iterator["Finding"]:
    from minicpm_edge.benchmark.machine import describe_machine, describe_model
    from minicpm_edge.doctor.findings import Finding, check_cache, check_machine, check_mlx

    report["machine"] = describe_machine()
    yield from check_machine(report["machine"])
    yield (mlx := check_mlx(report["machine"]))
    yield check_cache(settings.loading.get("cache_dir"))
    if mlx.status == "fail":
        return
    from minicpm_edge.doctor.checks import check_kernels, check_pair

    try:
        with settings.open_session() as session:
            model = report["model"] = describe_model(session)
            yield Finding("Model", "pass", f"{model['model']}, {model['precision']}, draft {model['draft'] or 'none'}")
            yield check_kernels(session)
            yield from check_pair(session)
    except Error as error:
        yield Finding("Model", "fail", "it did not run", in_flags(str(error)))
    except (ImportError, RuntimeError, ValueError) as error:
        yield Finding("Checks", "fail", f"{type(error).__name__}: {error}", "Please report it, with this output.")


def _without_paths(text: str, settings: Settings) -> str:
    """Cuts each path to its last name, which is enough for a bug report. A whole path can reveal who the user is."""
    named = [
        Path(str(settings.loading[name])).expanduser()
        for name in ("model", "draft", "cache_dir")
        if name in settings.loading
    ]
    for parent in [*(path.parent for path in named if path.is_absolute() or path.exists()), Path.home()]:
        if len(parent.parts) > 1:
            text = text.replace(str(parent), "…")
    return _PATH.sub("…/", text)


@click.command(cls=HelpfulCommand, examples=["minicpm-edge doctor", "minicpm-edge doctor --model demo --json"])
@flags(LOADING, without=("prompt_cache", "prompt_cache_bytes"))
@click.option("--json", "as_json", is_flag=True, help="Print JSON with no personal paths, for a bug report.")
def doctor(as_json: bool, **given: Any) -> int:
    """Check this machine, and that the model runs correctly on it."""
    settings, findings = Settings(given), []
    report: dict[str, Any] = {"format": "minicpm-edge-doctor", "version": 1, "model": None}
    for finding in _examine(settings, report):
        findings.append(finding)
        if not as_json:
            lines = [f"{finding.status.upper():5} {finding.name:14} {finding.detail}", finding.advice]
            click.echo(printable(f"\n{'':21}".join(filter(None, lines))))
    passed = all(finding.status != "fail" for finding in findings)
    if as_json:
        shared = [{key: _without_paths(text, settings) for key, text in asdict(found).items()} for found in findings]
        click.echo(json.dumps(report | {"passed": passed, "checks": shared}, indent=2))
    return 0 if passed else 1
