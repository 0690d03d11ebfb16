"""`Engine.load`, step by step. It runs on the caller's thread, and so does the progress callback."""

import os
from dataclasses import dataclass

from minicpm_edge.checkpoint.catalog import DEMO_DRAFT
from minicpm_edge.checkpoint.memory import check_weights_fit, context_limit, physical_memory
from minicpm_edge.checkpoint.pair import Name, Pair, fetch_pair
from minicpm_edge.checkpoint.sources import HubSettings, Report
from minicpm_edge.errors import ModelError
from minicpm_edge.events import ModelInfo, Progress
from minicpm_edge.models.cache import capacity_for
from minicpm_edge.options import FLAG, Rule, one_of, whole
from minicpm_edge.request import Prompter
from minicpm_edge.runtime import Runtime, clear_memory, default_precision
from minicpm_edge.worker import MLX_THREAD

_PATH = Rule("a string or a path", lambda value: isinstance(value, str | os.PathLike))
_RULES = {
    "model": _PATH,
    "draft": _PATH,
    "precision": one_of("native", "float32"),
    "draft_bits": one_of(4, 8, 16),
    "revision": Rule("a branch, a tag or a commit", lambda value: isinstance(value, str)),
    "max_context": whole(2),
    "cache_bytes": whole(0),
    "cache_dir": _PATH,
    "offline": FLAG,
}
# A round may write this many rows past the last token that it keeps.
_SPARE_ROWS = 64


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    model: Name = "4bit"
    draft: Name = "auto"
    precision: str | None = None
    draft_bits: int | None = None
    revision: str | None = None
    max_context: int | None = None
    cache_bytes: int | None = None
    cache_dir: Name | None = None
    offline: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None or name in ("model", "draft"):
                _RULES[name].check(name, value)


@dataclass
class Loaded:
    info: ModelInfo
    pair: Pair
    prompter: Prompter
    runtime: Runtime | None = None  # touched on the MLX thread alone

    def release(self) -> None:
        self.runtime = None
        clear_memory()


def _notices(options: LoadOptions, pair: Pair, prompter: Prompter) -> list[str]:
    name, notices = pair.target_source.name, []
    if pair.demo:
        notices.append("This is the demo: SmolLM2-135M, a small stand-in. Its answers and speed are not MiniCPM5's.")
    if not pair.draft and options.draft != "none":
        notices.append(f"No draft is known for {name}, so it runs without one. Pass --draft to name one.")
    if pair.draft and pair.draft.packing and options.draft_bits not in (None, 16, pair.draft.bits):
        notices.append(f"The draft is stored at {pair.draft.bits} bits, and runs as stored.")
    if not prompter.template.exists:
        notices.append(f"{name} has no chat template, so it continues plain text and does not answer questions.")
    return notices


def load(options: LoadOptions, report: Report) -> Loaded:
    hub = HubSettings(cache_dir=options.cache_dir, offline=options.offline)
    return load_pair(fetch_pair(options.model, options.draft, options.revision, hub, report), options, report)


def load_pair(pair: Pair, options: LoadOptions, report: Report) -> Loaded:
    precision = options.precision or MLX_THREAD.call(default_precision)
    expand, name, memory = precision == "float32", pair.target_source.name, physical_memory()
    draft_bits = int(options.draft_bits or (16 if expand else 4))
    weight_bytes, token_bytes = pair.weight_bytes(expand, draft_bits), pair.token_bytes(expand)
    check_weights_fit(name, weight_bytes, memory)
    trained = pair.target.config.max_position_embeddings
    max_context = context_limit(options.max_context, trained, weight_bytes, token_bytes, memory)
    # Enough for one chat at its longest; and a small `max_context` does not leave several chats short of room.
    usual_context = max(max_context, context_limit(None, trained, weight_bytes, token_bytes, memory))
    cache_bytes = options.cache_bytes
    if cache_bytes is None:
        cache_bytes = capacity_for(usual_context + _SPARE_ROWS) * token_bytes
    prompter = Prompter(pair.target, name, max_context)
    draft = pair.draft_source
    info = ModelInfo(
        model=name,
        revision=pair.target_source.revision,
        draft=None if draft is None else "demo" if draft.name == DEMO_DRAFT else draft.name,
        draft_revision=draft.revision if draft else None,
        precision=precision,
        max_context=max_context,
        cache_bytes=cache_bytes,
        demo=pair.demo,
        can_think=prompter.template.can_think,
        can_call_tools=prompter.template.can_call_tools,
        notices=tuple(_notices(options, pair, prompter)),
    )
    for notice in info.notices:
        report(Progress("notice", notice))
    loaded = Loaded(info, pair, prompter)
    _read_weights(loaded, expand, draft_bits, report)
    return loaded


def _read_weights(loaded: Loaded, expand: bool, draft_bits: int, report: Report) -> None:
    name = loaded.info.model

    def step() -> tuple[int, int]:
        try:
            if loaded.runtime is None:
                tokenizer = loaded.prompter.tokenizer
                loaded.runtime = Runtime(loaded.pair, expand, draft_bits, tokenizer, loaded.info.cache_bytes)
            return loaded.runtime.read_more()
        except (RuntimeError, MemoryError, ValueError) as cause:
            raise ModelError(f"MLX could not load {name}: {cause}. Run `minicpm-edge doctor`.") from None

    try:
        done, total = 0, 1
        while done < total:
            done, total = MLX_THREAD.call(step)
            report(Progress("load", name, done, total))
    except BaseException:
        MLX_THREAD.call(loaded.release)
        raise
