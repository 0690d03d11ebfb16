"""The settings of a conversion, and the display that shows its progress."""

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
class ConversionJob:
    source: str
    out: Path
    display: ProgressDisplay
    hub: HubSettings
    bits: int | None = None  # None means 4, or the source's own width for another format or with an adapter
    group_size: int | None = None
    head_bits: int | None = None
    calibrate: bool | None = None  # None means only at 4 bits or fewer
    calibration: Path | None = None
    adapter: str | None = None
    target: str | None = None  # for a draft: the target to measure it with
    revision: str | None = None
    force: bool = False
    report: bool = True

    def tell(self, text: str) -> None:
        self.display(Progress("notice", text))
