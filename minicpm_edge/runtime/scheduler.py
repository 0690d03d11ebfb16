"""Continuous batching: it admits requests to the loop between steps. Each step is one job of the MLX thread."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from minicpm_edge.decoding.context import Context
from minicpm_edge.decoding.drafting.prompt_lookup import RecentReplies
from minicpm_edge.decoding.drafting.whitespace import WhitespacePredictor
from minicpm_edge.decoding.loop import Loop
from minicpm_edge.decoding.sequence import Sequence
from minicpm_edge.errors import Error, ModelError
from minicpm_edge.events import Memory
from minicpm_edge.runtime.admission import Admission
from minicpm_edge.runtime.generation import Generation
from minicpm_edge.runtime.loaded_models import LoadedModels, clear_memory, trim_spare_buffers
from minicpm_edge.runtime.owner import Owner
from minicpm_edge.runtime.threads import MLX_THREAD, without_locals


class Scheduler:
    def __init__(self, name: str, load: Callable[[], LoadedModels], admission: Admission, loop: Loop) -> None:
        self._name, self._load, self.admission, self.loop = name, load, admission, loop
        self._recent = defaultdict[str, RecentReplies](RecentReplies)  # by partition, as is the next
        self._whitespace = defaultdict[str, WhitespacePredictor](WhitespacePredictor)
        self.loaded: LoadedModels | None = None
        self._stepping = self._unloading = False
        self._next_job = 0

    @property
    def models(self) -> LoadedModels:
        if not self.loaded:
            self.loaded = self._load()
        return self.loaded

    def load_more(self) -> tuple[int, int]:
        """Loads the next part of the weights, and returns the bytes that are loaded and the total."""
        try:
            self.models.load_more()
        except (RuntimeError, MemoryError, ValueError) as cause:
            raise ModelError(f"MLX could not load {self._name}: {cause}. Run `minicpm-edge doctor`.") from None
        return self.models.weight_bytes, self.models.total_bytes

    def add(self, generation: Generation) -> None:
        self.admission.generations.append(generation)
        if not self._stepping:
            self._stepping = True
            self._post_step()

    def memory(self) -> Memory:
        if not self.loaded:
            return Memory(0, 0)
        running = [generation.sequence.context for generation in self.admission.running if generation.sequence]
        contexts = {*self.loaded.pool.idle, *running}.union(*(store.waiting for store in self.loaded.stores.values()))
        return Memory(self.loaded.weight_bytes, sum(context.nbytes for context in contexts))

    def unload(self) -> None:
        """Give all the memory back, as soon as no request needs it."""
        self._unloading = True
        self._finish_ended()
        if not self.admission.generations:
            self._go_idle()

    def drop(self, partition: str, should_drop: Callable[[Owner | None], bool], thoroughly: bool) -> None:
        self._recent.pop(partition, None)
        if thoroughly:
            self._whitespace.pop(partition, None)
        if self.loaded:
            self.loaded.pool.drop(partition, should_drop)

    def _post_step(self) -> None:
        try:
            MLX_THREAD.post(self._step)
        except Error:  # The process is exiting, which has cancelled them all.
            self._finish_ended()

    def _step(self) -> None:
        if MLX_THREAD.jobs_done != self._next_job:
            self.loop.interrupt()
        self._next_job = MLX_THREAD.jobs_done + 1
        try:
            self._finish_ended()
            if self.admission.generations:
                self._run_round() if self.loaded and not self.loaded.unloaded else self.load_more()
        except BaseException as cause:
            self._recover(cause)
        self._stepping = bool(self.admission.generations)
        self._post_step() if self._stepping else self._go_idle()

    def _run_round(self) -> None:
        self.loop.step(self._admit())
        for generation in self.admission.running:
            if generation.sequence and generation.sequence.error:
                self._fail(generation, generation.sequence.error)
            else:
                generation.report_progress()
        trim_spare_buffers()
        self._finish_ended()

    def _admit(self) -> list[Sequence]:
        self.admission.admit(self.models, self._start)
        return [g.sequence for g in self.admission.running if g.sequence and not g.restore_more()]

    def _start(self, generation: Generation, take_context: Callable[[], Context]) -> None:
        self.loop.interrupt()
        try:
            learned = self._recent[generation.partition], self._whitespace[generation.partition]
            generation.start(take_context(), self.loop.planner, *learned)
            if folder := generation.prepared.request.cache_folder:
                generation.restore_from(self.models.store(folder), self.loop.planner.chunker.row_seconds)
        except Exception as cause:
            self._fail(generation, cause)

    def _finish_ended(self) -> None:
        for generation in [generation for generation in self.admission.generations if generation.over]:
            try:
                generation.channel.finish(generation.reply())
                # Otherwise one client could test guesses at another's reply, by watching the count of accepted tokens.
                if generation.prepared.request.options.client is None:
                    self._recent[generation.partition].add(generation.writer.tokens)
                if self.loaded:
                    self.admission.release(generation, self.loaded)
            except Exception as cause:
                self._fail(generation, cause)
            else:
                self.admission.remove(generation)

    def _recover(self, cause: BaseException) -> None:
        """Drops all contexts of a failed pass, which may be half written.

        If several requests shared it, each retries alone.
        """
        running = self.admission.running
        self.loop.stop()
        if self.loaded and self.loaded.unloaded:
            self.loaded = None
        for generation in running:
            generation.stop()
            generation.retries_alone = True
        if len(running) <= 1:
            for generation in running or list(self.admission.generations):
                self._fail(generation, cause)

    def _fail(self, generation: Generation, cause: BaseException) -> None:
        generation.stop()
        self.admission.remove(generation)
        if isinstance(cause, Error):
            error = type(cause)(f"{self._name} could not write the reply. {cause}")
        else:
            error = ModelError(
                f"{self._name} failed while writing a reply ({type(cause).__name__}: {cause}). "
                "The engine is still usable. If memory ran out, lower max_context."
            )
        error.__cause__ = without_locals(cause)
        generation.channel.finish(error)

    def _go_idle(self) -> None:
        self.loop.stop()
        if self._unloading:
            self.loaded, self._unloading = None, False
            self._recent.clear()
        with suppress(RuntimeError):  # A pass that ran ahead, and that no request waited for, may have failed.
            clear_memory()
