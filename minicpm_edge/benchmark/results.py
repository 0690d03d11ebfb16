"""The file format of a benchmark's result: raw samples, from which every table is derived."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from minicpm_edge.benchmark.arms import ReplyTiming
from minicpm_edge.errors import InputError
from minicpm_edge.files.saving import Output
from minicpm_edge.files.text import read_json

FORMAT, VERSION = "minicpm-edge-bench", 1
RESULT_FILE = Output("a benchmark's result", lambda data: f'"format": "{FORMAT}"'.encode() in data[:100])
_WAY_OUT = "Pass a file saved from `minicpm-edge bench --json`."
Phase = Literal["decode", "warm", "depth", "disk", "extraction", "sustained"]


@dataclass(frozen=True, kw_only=True)
class Sample:
    phase: Phase
    arm: str
    trial: int  # shared by the arms that ran one task back to back
    sampling: str
    kind: str
    at_seconds: float
    timing: ReplyTiming


@dataclass(kw_only=True)
class Result:
    machine: dict[str, Any]
    model: dict[str, Any]
    settings: dict[str, Any]
    complete: bool = False
    samples: list[Sample] = field(default_factory=list)
    footprints: dict[str, dict[str, float]] = field(default_factory=dict)
    pass_seconds: list[dict[str, float]] = field(default_factory=list)
    by_threads: dict[str, list[dict[str, float]]] = field(default_factory=dict)  # each like `pass_seconds`
    differences: list[dict[str, Any]] = field(default_factory=list)
    batches: list[dict[str, Any]] = field(default_factory=list)  # each a `BatchTiming`, with its arm and trial
    fidelity: dict[str, Any] = field(default_factory=dict)  # the build that it is compared with, and figures by text
    answers: list[dict[str, Any]] = field(default_factory=list)  # for each question: right, ran_away, tokens, seconds
    compared: int = 0  # pairs of replies that should have been the same

    def select(self, **wanted: object) -> list[Sample]:
        return [s for s in self.samples if all(getattr(s, name) == value for name, value in wanted.items())]

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **asdict(self)}


def as_json(results: Sequence[Result]) -> str:
    """Several models make an array."""
    return json.dumps(results[0].to_json() if len(results) == 1 else [result.to_json() for result in results])


def read_results(path: Path) -> list[Result]:
    saved = read_json(path, _WAY_OUT)
    return [_result(one, path) for one in (saved if isinstance(saved, list) and saved else [saved])]


def _result(saved: Any, path: Path) -> Result:
    if not isinstance(saved, dict) or saved.pop("format", None) != FORMAT:
        raise InputError(f"{path} is not a benchmark result. {_WAY_OUT}")
    if (version := saved.pop("version", None)) != VERSION:
        raise InputError(f"{path} is a result of format version {version}. Upgrade minicpm-edge.")
    try:
        saved["samples"] = [
            Sample(**sample | {"timing": ReplyTiming(**sample["timing"])}) for sample in saved["samples"]
        ]
        return Result(**saved)
    except (TypeError, KeyError) as cause:
        raise InputError(f"{path} is damaged ({cause}). {_WAY_OUT}") from None
