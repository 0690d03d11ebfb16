"""What a conversion is asked for, and whom it tells how it is going."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from minicpm_edge.checkpoint.sources import HubSettings
from minicpm_edge.events import Progress

T = TypeVar("T")


class ProgressDisplay(Protocol):
    def __call__(self, step: Progress) -> object:
        """A notice, or a step of a download."""

    def track(self, items: Collection[T], label: str) -> Iterable[T]: ...


@dataclass(frozen=True, kw_only=True)
class Job:
    source: str
    out: Path
    display: ProgressDisplay
    hub: HubSettings
    bits: int | None = None  # None keeps the source's own with another format or an adapter, and is otherwise 4
    group_size: int | None = None
    head_bits: int | None = None
    calibrate: bool | None = None  # None: at 4 bits or fewer
    calibration: Path | None = None
    adapter: str | None = None
    target: str | None = None  # of a draft, to measure it with
    revision: str | None = None
    force: bool = False
    report: bool = True

    def tell(self, text: str) -> None:
        self.display(Progress("notice", text))
