"""How far a build's predictions are from those of the widest build of the same model that is at hand."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from minicpm_edge.benchmark.machine import public_name
from minicpm_edge.checkpoint.catalog import TARGETS
from minicpm_edge.checkpoint.pair import Pair, fetch_pair
from minicpm_edge.checkpoint.sources import HubSettings, is_cached
from minicpm_edge.conversion.fidelity import compare
from minicpm_edge.conversion.job import ProgressDisplay
from minicpm_edge.errors import Error
from minicpm_edge.text.folder import TextFiles


def downloaded_builds(hub: HubSettings) -> list[Pair]:
    found = []
    for name in (name for name in TARGETS if is_cached(name, hub)):
        with suppress(Error):  # A damaged copy that was not asked for is no reason to stop.
            found.append(fetch_pair(name, "none", None, replace(hub, offline=True), lambda step: None))
    return found


def fidelity(pair: Pair, at_hand: Sequence[Pair], display: ProgressDisplay) -> dict[str, Any]:
    """It is empty if no other build of this model is downloaded. The widest build has no figures of its own."""
    alike = [other for other in at_hand if other.target.shapes == pair.target.shapes]
    if pair.adapter or all(other.target.folder == pair.target.folder for other in alike):
        return {}
    widest = max(alike, key=lambda other: other.target.nbytes)
    against = f"{public_name(widest)} ({widest.target.bits}-bit)"
    if widest.target.folder == pair.target.folder:
        return {"against": against, "texts": {}}
    tokenizer = TextFiles(widest.target.folder).tokenizer(widest.target.config.vocab_size)
    return {"against": against, "texts": compare(widest.target, pair.target, tokenizer, display)}
