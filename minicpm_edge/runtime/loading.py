"""`Engine.load`, step by step. It runs on the caller's thread, and so does the progress callback."""

from pathlib import Path

from minicpm_edge.checkpoint.catalog import DEMO_DRAFT
from minicpm_edge.checkpoint.memory import check_weights_fit, context_limit, physical_memory
from minicpm_edge.checkpoint.pair import Pair, fetch_pair
from minicpm_edge.checkpoint.sources import HubSettings, ProgressCallback
from minicpm_edge.decoding.loop import Loop
from minicpm_edge.decoding.planning.chunked_prefill import Chunker
from minicpm_edge.decoding.planning.planner import Planner
from minicpm_edge.events import ModelInfo, Progress
from minicpm_edge.kernels.choice import choose_kernels
from minicpm_edge.models.cache import capacity_for, token_bytes
from minicpm_edge.options import ResolvedOptions
from minicpm_edge.runtime.admission import SPARE_ROWS, Admission
from minicpm_edge.runtime.loaded_models import LoadedModels, usable_memory
from minicpm_edge.runtime.prompt_cache.folder import CacheFolder, default_folder
from minicpm_edge.runtime.prompter import Prompter
from minicpm_edge.runtime.scheduler import Scheduler
from minicpm_edge.runtime.session import LocalSession
from minicpm_edge.runtime.threads import MLX_THREAD, Process


def _notices(options: ResolvedOptions, pair: Pair, prompter: Prompter) -> list[str]:
    name, notices = pair.target_source.name, []
    if pair.demo:
        notices.append("This is the demo: SmolLM2-135M, a small stand-in. Its answers and speed are not MiniCPM5's.")
    if not pair.draft and options.draft != "none":
        notices.append(f"No draft is known for {name}, so it runs without one. Pass `draft` to name one.")
    if pair.draft and pair.draft.packing and options.draft_bits not in (None, 16, pair.draft.bits):
        notices.append(f"The draft is stored at {pair.draft.bits} bits, and runs as stored.")
    if not prompter.template.exists and pair.target_source.is_whole:
        notices.append(f"{name} has no chat template, so it continues plain text and does not answer questions.")
    return notices


def load(options: ResolvedOptions, report: ProgressCallback) -> LocalSession:
    hub = HubSettings(cache_dir=options.cache_dir, offline=options.offline)
    return load_pair(
        fetch_pair(options.model, options.draft, options.revision, hub, report, options.adapter), options, report
    )


def load_pair(pair: Pair, options: ResolvedOptions, report: ProgressCallback) -> LocalSession:
    name, memory, deterministic = pair.target_source.name, physical_memory(), options.max_concurrent == 1
    kernels = choose_kernels(
        options.precision, deterministic, lambda text: report(Progress("notice", text)), MLX_THREAD.call
    )
    Process.uses_blas |= kernels.as_float32
    draft_bits = int(options.draft_bits or (16 if kernels.as_float32 else 4))
    cache_dtype = kernels.cache_dtype(bool(pair.target.packing))
    weight_bytes = pair.weight_bytes(kernels, draft_bits)
    a_token = token_bytes(pair.configs, cache_dtype.size if cache_dtype else pair.target.value_bytes)
    if kernels.fallback:
        # This comes before the next check, because the fallback may be why the weights do not fit.
        report(Progress("notice", kernels.fallback))
    check_weights_fit(name, weight_bytes, MLX_THREAD.call(usable_memory))
    trained = pair.target.config.max_position_embeddings
    max_context = context_limit(options.max_context, trained, weight_bytes, a_token, memory)
    # The cache holds one chat at its longest. A small `max_context` does not shrink it, so several chats still fit.
    usual_context = max(max_context, context_limit(None, trained, weight_bytes, a_token, memory))
    cache_bytes = options.cache_bytes
    if cache_bytes is None:
        cache_bytes = capacity_for(usual_context + SPARE_ROWS) * a_token
    prompter = Prompter(pair.target, name, max_context, pair.target_source.is_whole)
    draft, notices = pair.draft_source, _notices(options, pair, prompter)
    info = ModelInfo(
        model=name,
        revision=pair.target_source.revision,
        draft=None if draft is None else "demo" if draft.name == DEMO_DRAFT else draft.name,
        draft_revision=draft.revision if draft else None,
        precision="float32" if kernels.as_float32 else "native",
        max_context=max_context,
        cache_bytes=cache_bytes,
        demo=pair.demo,
        can_think=prompter.template.can_think,
        can_call_tools=prompter.template.can_call_tools,
        longest_context=trained,
        vocab_size=pair.target.config.vocab_size,
        parameters=pair.target.parameters,
        bits=pair.target.bits,
        file_bytes=pair.target.nbytes,
        sampling=dict(vars(prompter.sampling)),
        notices=(*filter(None, [kernels.fallback]), *notices),
    )
    for notice in notices:
        report(Progress("notice", notice))
    asked = options.prompt_cache
    folder = CacheFolder(default_folder() if asked is True else Path(asked).expanduser().absolute()) if asked else None
    admission = Admission(options.max_concurrent, max(cache_bytes, capacity_for(max_context + SPARE_ROWS) * a_token))
    text_files = pair.text_files()

    def models() -> LoadedModels:
        now = pair.as_it_is_now(text_files)
        check_weights_fit(name, now.weight_bytes(kernels, draft_bits), usable_memory())
        return LoadedModels(now, kernels, draft_bits, cache_bytes, options.prompt_cache_bytes)

    scheduler = Scheduler(name, models, admission, Loop(Planner(chunker=Chunker(deterministic))))

    def is_same(now: Pair) -> bool:
        """Whether these files are the loaded model.

        While it is unloaded, new weights in the same folders count as the same.
        """
        loaded = scheduler.loaded
        kept = now.folders == pair.folders and now.configs == pair.configs and now.text_files() == text_files
        return kept and (not loaded or loaded.identity == now.identity(kernels, draft_bits))

    session = LocalSession(info, pair, kernels, prompter, scheduler, folder, is_same)
    try:
        done, total = 0, 1
        while done < total:
            done, total = session.inside(Scheduler.load_more)
            report(Progress("load", name, done, total))
    except BaseException:
        session.close()
        raise
    return session
