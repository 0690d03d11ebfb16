"""A target and its draft: found, fetched and checked, and then loaded."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minicpm_edge.checkpoint.adapters import Adapter, read_adapter
from minicpm_edge.checkpoint.catalog import DEMO_DRAFT, TARGETS, draft_for
from minicpm_edge.checkpoint.configs import ConfigFile, check_fit, draft_config, read_config, target_config
from minicpm_edge.checkpoint.inspection import Checkpoint, file_identity, inspect
from minicpm_edge.checkpoint.sources import (
    ADAPTER_FILES,
    DRAFT_FILES,
    TARGET_FILES,
    TEXT_FILES,
    HubSettings,
    ModelSource,
    ProgressCallback,
    is_cached,
    locate,
)
from minicpm_edge.errors import DownloadError, ForeignFormatError, ModelError
from minicpm_edge.events import Progress
from minicpm_edge.models.config import DraftConfig, StackConfig, TargetConfig
from minicpm_edge.options import Name

if TYPE_CHECKING:
    from minicpm_edge.kernels.interface import Kernels
    from minicpm_edge.models.draft import Draft
    from minicpm_edge.models.target import Target

_WITHOUT_DRAFT = ' To run without the draft, use `draft="none"`.'
_WHY_8_BITS = "The default build is 8bit, since 4bit gives far more wrong answers."
_WITH_4_BITS = ' To use the 4-bit build that is already here, pass `model="4bit"`.'


@dataclass(frozen=True)
class Pair:
    target_source: ModelSource
    target: Checkpoint[TargetConfig]
    draft_source: ModelSource | None
    draft: Checkpoint[DraftConfig] | None
    adapter: Adapter | None = None

    @property
    def demo(self) -> bool:
        return draft_for(self.target.config) == DEMO_DRAFT

    def weight_bytes(self, kernels: "Kernels", draft_bits: int) -> int:
        if kernels.as_float32:
            return 4 * (self.target.parameters + (self.draft.parameters if self.draft else 0))
        if not self.draft:
            return self.target.nbytes
        config = self.target.config
        rough_head = (
            config.vocab_size * config.hidden_size * 4.5 / 8 if kernels.uses_rough_head and self.target.bits > 6 else 0
        )
        draft = min(self.draft.nbytes, self.draft.parameters * (draft_bits + 0.5) / 8)
        return int(self.target.nbytes + draft + rough_head)

    @property
    def configs(self) -> list[StackConfig]:
        return [self.target.config] + ([self.draft.config] if self.draft else [])

    def identity(self, kernels: "Kernels", draft_bits: int) -> str:
        """All that the values in its caches depend on, besides the tokens."""
        adapter = self.adapter and (self.adapter.modules, file_identity(self.adapter.file))
        return repr((self.target.identity, adapter, self.draft and (self.draft.identity, draft_bits), kernels.name))

    @property
    def folders(self) -> list[Path]:
        files = [part.file.path for part in (self.target, self.draft) if part]
        return [file.parent.resolve() for file in files + ([self.adapter.file] if self.adapter else [])]

    def text_files(self) -> dict[str, object]:
        """Identifies the files that an engine keeps in memory even while it is unloaded, such as the tokenizer."""
        files = (self.target.folder / name for name in TEXT_FILES)
        checksums: dict[str, object] = {file.name: zlib.crc32(file.read_bytes()) for file in files if file.is_file()}
        return checksums | {"config.json": self.target.file.get("eos_token_id")}

    def as_it_is_now(self, text_files: dict[str, object]) -> "Pair":
        """Checks the files again before a reload.

        The weights may have changed, but nothing that the engine has kept may.
        """
        name, file = self.target_source.name, read_config(self.target.folder)
        target = inspect(file, target_config(file))
        draft = self.draft and inspect(file := ConfigFile(self.draft.file.path), draft_config(file))
        lora = self.adapter and read_adapter(self.adapter.file.parent, target.shapes, name)
        now = replace(self, target=target, draft=draft, adapter=lora)
        if now.configs != self.configs or now.text_files() != text_files:
            raise ModelError(
                f"The config, tokenizer or template of {name} has changed since it was loaded. "
                "Load it again, or restart the server."
            )
        return now

    def build(self, kernels: "Kernels", draft_bits: int) -> "tuple[Target, Draft | None]":
        return self.build_in_parts(kernels, draft_bits)[:2]

    def build_in_parts(self, kernels: "Kernels", draft_bits: int) -> "tuple[Target, Draft | None, dict[str, Any]]":
        """The models, with their weights still unread; and the files' own arrays that each part is made from."""
        from minicpm_edge.checkpoint.weights import Weights
        from minicpm_edge.models.draft import Draft
        from minicpm_edge.models.target import Target

        own = Weights(self.target, as_float32=kernels.as_float32, adapter=self.adapter, lazy=True)
        target = Target(self.target.config, own, kernels)
        if not self.draft:
            return target, None, own.raw
        weights = Weights(self.draft, as_float32=kernels.as_float32, dtype=own.dtype, bits=draft_bits, lazy=True)
        return target, Draft(self.draft.config, weights, target), own.raw | weights.raw


@contextmanager
def _advising(advice: str) -> Iterator[None]:
    try:
        yield
    except DownloadError as error:
        error.args = (f"{error}{advice}",)
        raise


@contextmanager
def _as_named(model: Name) -> Iterator[None]:
    """Makes the advice to convert a model use the user's own name for it, and not a folder in the hub's cache."""
    try:
        yield
    except ForeignFormatError as error:
        raise ForeignFormatError(model, error.kind, error.quantization) from None


def _draft_name(draft: Name, target: TargetConfig) -> Name | None:
    return draft_for(target) if draft == "auto" else None if draft == "none" else draft


def size_of_pair(model: Name, draft: Name, revision: str | None, hub: HubSettings) -> int:
    """Only configs are fetched for it. The demo's draft comes with the package."""
    source = locate(model, TARGET_FILES, hub, revision)
    name = _draft_name(draft, target_config(read_config(source.folder)))
    return source.size() + (locate(name, DRAFT_FILES, hub).size() if name and name != DEMO_DRAFT else 0)


def fetch_pair(
    model: Name,
    draft: Name,
    revision: str | None,
    hub: HubSettings,
    report: ProgressCallback,
    adapter: Name | None = None,
) -> Pair:
    """All configs are checked before any large file is fetched, and all headers before any weight is read."""
    hub = hub.telling(report)
    advice = "" if model in ("demo", TARGETS["demo"]) else ' To try a small demo pair, use `model="demo"`.'
    if model == "8bit" and is_cached("4bit", hub, revision) and not is_cached("8bit", hub, revision):
        report(Progress("notice", _WHY_8_BITS + _WITH_4_BITS))
        advice = _WITH_4_BITS
    with _advising(advice):
        with _as_named(model):
            target_source = locate(model, TARGET_FILES, hub, revision)
            target_file = read_config(target_source.folder)
            target = target_config(target_file)
        draft_name = _draft_name(draft, target)
        with _advising(_WITHOUT_DRAFT):
            draft_source = None if draft_name is None else locate(draft_name, DRAFT_FILES, hub)
        if draft_source:
            draft_file = read_config(draft_source.folder)
            check_fit(draft_config(draft_file), target, draft_source.name, target_source.name)
        adapter_source = None if adapter is None else locate(adapter, ADAPTER_FILES, hub)
        for source in (target_source, draft_source, adapter_source):
            if source and source.notice:
                report(Progress("notice", source.notice))
        for source in filter(None, (adapter_source, target_source)):
            source.fetch(report)
        with _as_named(model):
            checked = inspect(target_file, target)
        lora = read_adapter(adapter_source.folder, checked.shapes, target_source.name) if adapter_source else None
        if not draft_source:
            return Pair(target_source, checked, None, None, lora)
        with _advising(_WITHOUT_DRAFT):
            draft_source.fetch(report)
        return Pair(target_source, checked, draft_source, inspect(draft_file, draft_config(draft_file)), lora)
