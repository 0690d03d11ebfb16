"""What a reader must know before trusting a figure, or comparing two."""

from collections.abc import Sequence
from typing import Any

from minicpm_edge.benchmark.arms import LLAMA_CPP
from minicpm_edge.benchmark.results import Result
from minicpm_edge.benchmark.tables import ResultTable

_UNKNOWN = "unknown"


def _with_revision(name: str | None, revision: str | None) -> str:
    return f"{name} at {revision[:7]}" if revision else name or "none"


def _lines(result: Result) -> list[dict[str, Any]]:
    """None is unknown, and an empty string does not apply."""
    machine, model, settings = result.machine, result.model, result.settings
    power, sampled, questions = machine.get("power") or {}, settings["samplings"]["sampled"], settings.get("questions")
    heat = dict.fromkeys(filter(None, (machine.get("thermal"), machine.get("thermal_after"))))
    return [
        {
            "chip": machine["chip"],
            "CPU cores": machine.get("cores"),
            "GPU cores": machine.get("gpu_cores") if machine["os"].startswith("macOS") else "not used",
            "memory": f"{machine['memory_bytes'] / 2**30:.0f} GiB",
            "system": machine["os"],
        },
        {
            "power source": power.get("source"),
            "power mode": power.get("mode") or ("low power" if power.get("low_power_mode") else None),
            "thermal state": ", then ".join(heat) or None,
            "date": machine.get("date"),
        },
        machine["versions"] | {"Python": machine.get("python"), LLAMA_CPP: machine.get(LLAMA_CPP, "")},
        {
            "model": _with_revision(model["model"], model.get("revision")),
            "build": f"{model['bits']}-bit, run as {model['precision']}",
            "adapter": model.get("adapter") or "",
            "draft": _with_revision(model["draft"], model.get("draft_revision")),
            "draft's bits": settings.get("draft_bits") or "",
            "kernels": model.get("kernels"),
            "our threads": model.get("threads") or "",
            "mlx-lm run as": model.get("mlx_lm_precision") if settings["room_for_mlx_lm"] else "",
        },
        {
            "reply length": f"up to {settings['max_tokens']:,} tokens",
            "repeats": settings["repeats"],
            "prompts": settings.get("prompts"),
            "when sampled": f"temperature {sampled['temperature']:g}, top-p {sampled['top_p']:g}",
            "questions": questions or "",
        },
    ]


def conditions(result: Result) -> dict[str, str]:
    return {name: _UNKNOWN if value is None else str(value) for line in _lines(result) for name, value in line.items()}


def _warnings(result: Result) -> list[str]:
    applies = {
        "The demo pair is a small stand-in, not MiniCPM5.": result.model["demo"],
        "Memory is too short for a second copy of the weights, so mlx-lm and load times are left out.": (
            not result.settings["room_for_mlx_lm"]
        ),
        "The draft changed a reply beyond what rounding explains. Please report it, with the JSON result.": any(
            not found["near_tie"] for found in result.differences
        ),
        "A run was interrupted.": not result.complete,
    }
    return [warning for warning, holds in applies.items() if holds]


def _differing(results: Sequence[Result]) -> dict[str, list[str]]:
    each = list(map(conditions, results))
    values = {name: [own.get(name, "") for own in each] for name in dict.fromkeys(name for own in each for name in own)}
    return {name: found for name, found in values.items() if len(set(found)) > 1}


def heading(results: Sequence[Result]) -> list[str]:
    """The conditions that they share, a few to a line, and then any warnings."""
    first, differing = conditions(results[0]), _differing(results)
    shared = (
        "; ".join(f"{name}: {first[name]}" for name in line if first[name] and name not in differing)
        for line in _lines(results[0])
    )
    return [*filter(None, shared), *dict.fromkeys(warning for result in results for warning in _warnings(result))]


def differences(results: Sequence[Result], names: Sequence[str]) -> ResultTable:
    rows = [[name, *(value or "-" for value in found)] for name, found in _differing(results).items()]
    return ResultTable("Where the conditions differ", ["condition", *names], rows)
