"""`minicpm-edge bench`: what is run, and in which order."""

import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import count, product
from pathlib import Path
from time import perf_counter

from minicpm_edge.api.engine import Engine
from minicpm_edge.benchmark.arms import (
    DRAFT_OFF,
    DRAFT_ON,
    FIXED,
    FREE,
    LLAMA_CPP,
    LLAMA_CPP_DRAFT,
    MLX_LM,
    WIRED,
    Arm,
    EngineArm,
    ReplyTiming,
    Task,
    empty_caches,
    in_rotating_order,
    with_peak_memory,
    with_wired_limit,
)
from minicpm_edge.benchmark.baseline import MlxLmArm
from minicpm_edge.benchmark.extraction import EXTRACTIONS, Extraction
from minicpm_edge.benchmark.footprint import measure_footprint
from minicpm_edge.benchmark.llama_cpp import LlamaCppArm, draft_flags, instructions
from minicpm_edge.benchmark.machine import describe_machine, describe_model, peer_precision, thermal_state
from minicpm_edge.benchmark.probes import first_difference, pass_seconds, pass_seconds_on
from minicpm_edge.benchmark.questions import Question
from minicpm_edge.benchmark.results import Phase, Result, Sample
from minicpm_edge.benchmark.together import BatchArm, EngineBatchArm
from minicpm_edge.benchmark.workloads import WARM_UP, BenchmarkPrompt, built_in, of_length
from minicpm_edge.checkpoint.memory import physical_memory
from minicpm_edge.errors import ContextError, InputError
from minicpm_edge.files.sizes import human_size
from minicpm_edge.models.cache import token_bytes
from minicpm_edge.options import Sampling
from minicpm_edge.runtime.loaded_models import usable_memory
from minicpm_edge.runtime.prompt_cache.folder import CacheFolder
from minicpm_edge.runtime.session import LocalSession
from minicpm_edge.runtime.threads import MLX_THREAD

# What a model with no sampling settings of its own is measured at: MiniCPM5's.
_USUAL_SAMPLING = Sampling(temperature=1.0, top_p=0.95)
_SHORT_REPLY = 32
FollowUp = Callable[[Arm, Task, Sample], None]
BenchmarkStep = tuple[str, Callable[[], object]]


@dataclass(frozen=True, kw_only=True)
class BenchmarkPlan:
    max_tokens: int
    repeats: int
    depths: tuple[int, ...]
    sustained_minutes: float
    draft_bits: int | None
    concurrency: tuple[int, ...]
    threads: tuple[int, ...] = ()
    parts: tuple[str, ...]
    extractions: int
    prompts: str  # This and the next describe, for a reader, which prompts and questions were used.
    questions: str | None
    think: bool
    answer_tokens: int
    quick: bool = False


class Benchmark:
    """Run its `steps` in order. `result` is whole after each, so an interrupted run keeps what it measured."""

    def __init__(
        self,
        session: LocalSession,
        prompts: list[BenchmarkPrompt],
        questions: list[Question],
        settings: BenchmarkPlan,
        gguf: Path | None,
        gguf_draft: Path | None,
    ) -> None:
        self._session, self._prompts, self._settings = session, prompts, settings
        self._prompter, info, self._questions = session.prompter, session.info, questions
        Engine(session).count_tokens("", think=settings.think)  # A model that cannot think must say so now.
        if settings.threads and not session.kernels.threads:
            raise InputError("--threads is for our CPU kernels, and this model runs on MLX's own. Leave it out.")
        own = self._prompter.sampling
        self._samplings = {"greedy": Sampling(), "sampled": _USUAL_SAMPLING if own.greedy else own}
        longest = max([*settings.depths, *(len(self._ids(prompt)) for prompt in prompts)])
        if longest + settings.max_tokens > info.max_context:
            raise ContextError(
                f"A prompt of {longest:,} tokens and a reply of {settings.max_tokens:,} do not fit the context of "
                f"{info.max_context:,}. Shorten them, or leave out --max-context.",
                prompt_tokens=longest,
                max_context=info.max_context,
            )
        drafting = with_peak_memory(EngineArm(session, "auto"), session)
        self._arms: dict[str, Arm] = {DRAFT_ON: drafting, DRAFT_OFF: EngineArm(session, "off")}
        self._gguf, self._gguf_draft = gguf, gguf_draft
        self._context = min(info.max_context, 2 * (longest + 2 * settings.max_tokens) + 256)
        if sys.platform == "darwin":
            self._arms[WIRED] = with_wired_limit(EngineArm(session, "auto"))
        self._batch_arms: dict[str, BatchArm] = {
            DRAFT_ON: EngineBatchArm(session),
            DRAFT_OFF: EngineBatchArm(session, "off"),
        }
        self._fixed: dict[str, Arm] = {FIXED: EngineArm(session, "fixed")} if info.draft else {}
        weights = session.pair.weight_bytes(session.kernels, settings.draft_bits or 4)
        cache, usable = longest * token_bytes(session.pair.configs, 2), MLX_THREAD.call(usable_memory)
        if weights + cache > usable:
            raise ContextError(
                f"A prompt of {longest:,} tokens needs {human_size(weights + cache)} of memory, and this machine can "
                f"give it {human_size(usable)}. Use shorter --depths."
            )
        # mlx-lm holds a second copy of the weights, and a machine that swaps measures nothing.
        theirs = 4 * session.pair.target.parameters if peer_precision(session) == "float32" else weights
        self._mlx_lm_fits = weights + theirs + 2 * cache < min(0.7 * physical_memory(), 0.9 * usable)
        self._trials, self._began = count(), perf_counter()
        samplings = {name: vars(sampling) for name, sampling in self._samplings.items()}
        self.result = Result(
            machine=describe_machine(),
            model=describe_model(session),
            settings=asdict(settings) | {"samplings": samplings, "room_for_mlx_lm": self._mlx_lm_fits},
        )

    def steps(self) -> Iterator[BenchmarkStep]:
        settings, wanted = self._settings, self._settings.parts
        if self._mlx_lm_fits and "footprint" in wanted:
            for arm in (DRAFT_ON, DRAFT_OFF, MLX_LM):
                yield "Load time and memory", partial(self._footprint, arm)
        if not set(wanted) <= {"quality", "threads"}:
            yield "Warming up", self._warm_up
        for _, depth in product(range(settings.repeats), settings.depths if "depths" in wanted else ()):
            yield "Prompt lengths", partial(self._depth, depth)
        for repeat, prompt, sampling in product(range(settings.repeats), self._prompts, self._samplings):
            if "decoding" in wanted:
                yield "Decoding", partial(self._decode, prompt, sampling, first_time=not repeat)
        for extraction in (
            EXTRACTIONS[: settings.extractions] if "extraction" in wanted and self._prompter.end_ids else ()
        ):
            yield "Extraction", partial(self._extract, extraction)
        for repeat, requests in product(
            range(settings.repeats + 1), settings.concurrency if "concurrency" in wanted else ()
        ):
            yield "Several at once", partial(self._together, requests, repeat)
        for _ in range(3 * settings.repeats if "passes" in wanted else 0):
            yield "The cost of a pass", self._passes
        for _, threads in product(range(3 * settings.repeats), settings.threads if "threads" in wanted else ()):
            yield "Threads", partial(self._threads, threads)
        if settings.sustained_minutes:
            yield f"Sustained, {settings.sustained_minutes:g} minutes", self._sustain
        for number in range(len(self._questions)):
            yield "Questions", partial(self._ask, number)

    def close(self) -> None:
        self.result.machine["thermal_after"] = thermal_state()
        for arm in self._arms.values():
            if isinstance(arm, LlamaCppArm):
                arm.close()
        self._arms.clear()  # mlx-lm's weights must not stay beside the next model's.
        self._batch_arms.clear()
        self._fixed.clear()

    def _ids(self, prompt: BenchmarkPrompt) -> list[int]:
        return self._prompter.template.encode(prompt.messages)

    def _footprint(self, arm: str) -> None:
        task = Task(self._ids(WARM_UP), min(_SHORT_REPLY, self._settings.max_tokens))
        self.result.footprints[arm] = measure_footprint(self._session, arm, self._settings.draft_bits, task)

    def _warm_up(self) -> None:
        if self._mlx_lm_fits:
            loaded = self._session
            baseline = MlxLmArm(loaded.pair.target, peer_precision(loaded), self._prompter.end_ids, loaded.pair.adapter)
            self._arms[MLX_LM], self._batch_arms[MLX_LM] = baseline, baseline.batch
        if self._gguf:
            self.result.machine[LLAMA_CPP] = instructions()
            self._arms[LLAMA_CPP] = LlamaCppArm(self._gguf, self._context)
            if self._gguf_draft:
                self._arms[LLAMA_CPP_DRAFT] = LlamaCppArm(self._gguf, self._context, draft_flags(self._gguf_draft))
        if self._settings.parts == ("concurrency",):
            return  # That part does its own warming up.
        for (name, arm), sampling in product((self._arms | self._fixed).items(), self._samplings.values()):
            # mlx-lm has no planner that must learn the machine's costs.
            tokens = _SHORT_REPLY // 4 if name == MLX_LM else _SHORT_REPLY
            arm(Task(self._ids(WARM_UP), min(tokens, self._settings.max_tokens), sampling))

    def _trial(
        self,
        phase: Phase,
        arms: Mapping[str, Arm],
        task: Task,
        sampling: str,
        prompt: BenchmarkPrompt,
        follow_up: FollowUp | None = None,
    ) -> dict[str, ReplyTiming]:
        trial, timings = next(self._trials), {}
        if self._settings.quick and (phase, sampling) != ("decode", "greedy"):
            # On a CPU, mlx-lm is so slow that it would take most of a quick run's time.
            arms = {name: arm for name, arm in arms.items() if name != MLX_LM}
        for name, arm in in_rotating_order(arms, trial // len(self._samplings) if phase == "decode" else trial):
            sample = Sample(
                phase=phase,
                arm=name,
                trial=trial,
                sampling=sampling,
                kind=prompt.kind,
                at_seconds=perf_counter() - self._began,
                timing=arm(task),
            )
            timings[name] = sample.timing
            self.result.samples.append(sample)
            if follow_up and name != FIXED:
                follow_up(arm, task, sample)
        return timings

    def _later_turns(self, prompt: BenchmarkPrompt, arm: Arm, task: Task, first: Sample) -> None:
        messages, timing = list(prompt.messages), first.timing
        for turn in prompt.follow_ups:
            answer = self._prompter.tokenizer.decode([t for t in timing.tokens if t not in self._prompter.end_ids])
            messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": turn}]
            ids = self._prompter.template.encode(messages)
            if len(ids) >= self._session.info.max_context:
                return
            timing = arm(replace(task, prompt=ids, max_tokens=task.max_tokens if prompt.later_turns else 1, warm=True))
            self.result.samples.append(replace(first, phase="warm", timing=timing))

    def _decode(self, prompt: BenchmarkPrompt, sampling: str, first_time: bool) -> None:
        task = Task(self._ids(prompt), self._settings.max_tokens, self._samplings[sampling], len(self.result.samples))
        arms = {**self._arms, **(self._fixed if first_time else {})}
        follow_up = partial(self._later_turns, prompt) if sampling == "greedy" else None
        timings = self._trial("decode", arms, task, sampling, prompt, follow_up)
        plain = timings.pop(DRAFT_OFF).tokens
        for arm in (LLAMA_CPP, LLAMA_CPP_DRAFT):
            timings.pop(arm, None)  # It has other weights.
        if sampling != "greedy":
            timings.pop(MLX_LM, None)  # It draws other random numbers.
        for name, timing in timings.items():
            found = self._difference(task, plain, timing.tokens)
            self.result.compared += 1
            if found:
                self.result.differences.append({"arm": name, "sampling": sampling, "kind": prompt.kind, **found})

    def _difference(self, task: Task, plain: list[int], other: list[int]) -> dict[str, object] | None:
        return self._session.inside(lambda scheduler: first_difference(scheduler.models.target, task, plain, other))

    def _depth(self, depth: int) -> None:
        """Asks three kinds of question after one filler text, because the draft's gain depends on the kind.

        Only the first is uncached.
        """
        cold, *warm = (of_length(depth, question, self._ids) for question in built_in()[:3])
        prompt, task = BenchmarkPrompt(str(depth), []), Task(cold, self._settings.max_tokens)
        trials = [next(self._trials) for _ in warm]

        def other_kinds(arm: Arm, task: Task, first: Sample) -> None:
            for trial, ids in zip(trials, warm, strict=True):
                self.result.samples.append(
                    replace(first, trial=trial, timing=arm(replace(task, prompt=ids, warm=True)))
                )

        self._trial("depth", self._arms, task, "greedy", prompt, other_kinds)
        with tempfile.TemporaryDirectory() as scratch:
            arm = EngineArm(self._session.for_connection(CacheFolder(Path(scratch))), "auto")
            try:
                arm(replace(task, max_tokens=1))
                self._trial("disk", {DRAFT_ON: arm}, replace(task, max_tokens=1), "greedy", prompt)
            finally:
                empty_caches(self._session)  # It waits until nothing more is being written into the folder.

    def _extract(self, extraction: Extraction) -> None:
        prompt, off = BenchmarkPrompt("extraction", extraction.messages), self._arms[DRAFT_OFF]
        task = Task(self._ids(prompt), self._settings.max_tokens, schema=extraction.schema)
        arms = {
            DRAFT_ON: self._arms[DRAFT_ON],
            DRAFT_OFF: off,
            FREE: lambda task: off(replace(task, schema=None, max_tokens=min(task.max_tokens, 48))),
        }
        self._trial("extraction", arms, task, "greedy", prompt)

    def _together(self, requests: int, repeat: int) -> None:
        """Each group of prompts once. The first repeat only warms up, on one group."""
        # The same prompt twice would be read once, which mlx-lm's batch does not do.
        varied = [*self._prompts, *(prompt for prompt in built_in() if prompt not in self._prompts)]
        for first in range(0, max(1, len(self._prompts) - requests + 1) if repeat else 1, requests):
            prompts = [self._ids(varied[(first + n) % len(varied)]) for n in range(requests)]
            trial, most = next(self._trials), self._settings.max_tokens
            for name, arm in in_rotating_order(self._batch_arms, trial):
                timing = arm(prompts, most if repeat else min(most, _SHORT_REPLY // 4))
                if repeat:
                    self.result.batches.append({"arm": name, "trial": trial, **asdict(timing)})

    def _ask(self, number: int) -> None:
        """As a user would: with the model's own sampling, and the draft on."""
        question, settings = self._questions[number], self._settings
        if not number:
            empty_caches(self._session)
        began = perf_counter()
        reply = Engine(self._session).generate(
            question.prompt.messages, think=settings.think, max_tokens=settings.answer_tokens, seed=number
        )
        seconds, ran_away = perf_counter() - began, reply.finish_reason == "length"
        right = not ran_away and question.is_answered_by(reply.text)
        self.result.answers.append(
            {"right": right, "ran_away": ran_away, "tokens": len(reply.tokens), "seconds": seconds}
        )

    def _passes(self) -> None:
        prompt = self._ids(WARM_UP)
        self.result.pass_seconds.append(
            self._session.inside(lambda scheduler: pass_seconds(scheduler.models.target, prompt))
        )

    def _threads(self, threads: int) -> None:
        prompt = self._ids(WARM_UP)
        seconds = self._session.inside(lambda scheduler: pass_seconds_on(threads, scheduler.models.target, prompt))
        self.result.by_threads.setdefault(str(threads), []).append(seconds)

    def _sustain(self) -> None:
        end = perf_counter() + 60 * self._settings.sustained_minutes
        ours = {name: self._arms[name] for name in (DRAFT_ON, DRAFT_OFF)}
        # One prompt throughout, so that a change in speed is the machine's.
        task = Task(self._ids(self._prompts[0]), self._settings.max_tokens)
        while perf_counter() < end:
            self._trial("sustained", ours, task, "greedy", self._prompts[0])
