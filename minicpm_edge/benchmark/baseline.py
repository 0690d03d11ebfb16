"""mlx-lm on the same weights: the baseline of benchmarks, and the oracle of `doctor`."""

import json
import tempfile
import threading
from collections.abc import Sequence, Set
from pathlib import Path
from time import perf_counter
from typing import Any

import mlx.core as mx

from minicpm_edge.benchmark.arms import ReplyTiming, Task, waits_between
from minicpm_edge.benchmark.together import BatchTiming
from minicpm_edge.checkpoint.adapters import Adapter
from minicpm_edge.checkpoint.configs import config_for_mlx_lm
from minicpm_edge.checkpoint.inspection import Checkpoint
from minicpm_edge.checkpoint.weights import lora_arrays, table_arrays
from minicpm_edge.models.config import TargetConfig
from minicpm_edge.prefixes import common_prefix
from minicpm_edge.runtime.threads import MLX_THREAD, Process


def load_in_mlx_lm(stored: Checkpoint[TargetConfig]) -> Any:
    """Lazily, through a folder that shows mlx-lm nothing but the shards and the config that we have checked."""
    from mlx_lm.utils import load_model

    with tempfile.TemporaryDirectory() as view:
        Path(view, "config.json").write_text(json.dumps(config_for_mlx_lm(stored.file.values, stored.config)))
        for index, shard in enumerate(stored.shards):
            Path(view, f"model-{index}.safetensors").symlink_to(shard.resolve())
        return load_model(Path(view), lazy=True)[0]


def _adapt(model: Any, adapter: Adapter) -> None:
    from mlx.utils import tree_unflatten
    from mlx_lm.tuner.lora import LoRALinear

    for name, table in table_arrays(adapter).items():
        own = dict(model.named_modules())[name]
        if "scales" in own:
            own.weight, own.scales, own.biases = mx.quantize(table.astype(own.scales.dtype), own.group_size, own.bits)
        else:
            own.weight = table.astype(own.weight.dtype)
    modules, adapted = dict(model.named_modules()), []
    for name, (down, up) in lora_arrays(adapter).items():
        layer = LoRALinear.from_base(modules[name], r=down.shape[0], scale=1.0)
        layer.lora_a, layer.lora_b = down.T, up.T
        adapted.append((name, layer))
    model.update_modules(tree_unflatten(adapted))


def load_baseline(stored: Checkpoint[TargetConfig], precision: str, adapter: Adapter | None = None) -> Any:
    from mlx_lm.utils import dequantize_model

    model = load_in_mlx_lm(stored)
    with mx.stream(mx.cpu):  # The weights are unread, and the GPU must not be the one to wait for the disk.
        if precision == "float32":
            model.set_dtype(mx.float32)
            model = dequantize_model(model)
    if adapter:
        _adapt(model, adapter)
    return model


def logits_by_layer(model: Any, tokens: Sequence[int]) -> mx.array:
    """[tokens, vocab].

    Each layer is loaded, run and freed in turn, so the model is never in memory whole. It cannot be used again.
    """
    stack = model.model
    mx.eval(stack.embed_tokens.parameters())
    x = stack.embed_tokens(mx.array(list(tokens))[None])
    while stack.layers:
        mx.eval((layer := stack.layers.pop(0)).parameters())
        mx.eval(x := layer(x, "causal"))
    mx.eval(model.parameters())
    head = stack.embed_tokens.as_linear if model.args.tie_word_embeddings else model.lm_head
    return mx.array(head(stack.norm(x))[0], mx.float32)


class MlxLmArm:
    """Its own `generate_step`, with its own sampler and prompt cache. It is spared detokenizing."""

    def __init__(
        self, stored: Checkpoint[TargetConfig], precision: str, end_ids: Set[int], adapter: Adapter | None = None
    ) -> None:
        self._model = MLX_THREAD.call(lambda: load_baseline(stored, precision, adapter))
        MLX_THREAD.call(lambda: mx.eval(self._model.parameters()))
        self._end_ids = end_ids
        self._cache: list[Any] = []
        self._cached: list[int] = []

    def __call__(self, task: Task) -> ReplyTiming:
        abandoned = threading.Event()
        try:
            return MLX_THREAD.call(lambda: self._run(task, abandoned))
        finally:
            abandoned.set()

    def batch(self, prompts: Sequence[list[int]], max_tokens: int) -> BatchTiming:
        return MLX_THREAD.call(lambda: self._batch(prompts, max_tokens))

    def _batch(self, prompts: Sequence[list[int]], max_tokens: int) -> BatchTiming:
        """The loop of its `batch_generate`, with a clock and without the detokenizing."""
        from mlx_lm.generate import BatchGenerator

        began = perf_counter()
        stops = [[token] for token in self._end_ids]
        generator = BatchGenerator(self._model, stop_tokens=stops, stream=mx.default_stream(mx.default_device()))
        moments: dict[int, list[float]] = {uid: [] for uid in generator.insert(prompts, [max_tokens] * len(prompts))}
        while not Process.exiting and (responses := generator.next_generated()):
            for response in responses:
                moments[response.uid].append(perf_counter() - began)
        generator.close()
        mx.synchronize()
        first, last = ([own[at] for own in moments.values()] for at in (0, -1))
        return BatchTiming(max(last), list(map(len, moments.values())), first, last)

    def _run(self, task: Task, abandoned: threading.Event) -> ReplyTiming:
        from mlx_lm.generate import generate_step
        from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache
        from mlx_lm.sample_utils import make_logits_processors, make_sampler

        settings = task.sampling
        top_p, penalty = settings.top_p % 1, settings.repetition_penalty  # mlx-lm writes "no top-p" as 0.
        sampler = make_sampler(settings.temperature, top_p=top_p, min_p=settings.min_p, top_k=settings.top_k)
        processors = make_logits_processors(repetition_penalty=penalty) if penalty != 1 else None
        mx.random.seed(task.seed)
        began = perf_counter()
        cached = min(common_prefix(self._cached, task.prompt), len(task.prompt) - 1) if task.warm else 0
        if cached:
            trim_prompt_cache(self._cache, self._cache[0].offset - cached)
        else:
            self._cache = make_prompt_cache(self._model)
        tokens, moments = [], []
        for token, _ in generate_step(
            mx.array(task.prompt[cached:]),
            self._model,
            max_tokens=task.max_tokens,
            sampler=sampler,
            logits_processors=processors,
            prompt_cache=self._cache,
        ):
            tokens.append(token)
            moments.append(perf_counter())
            if token in self._end_ids or abandoned.is_set() or Process.exiting:
                break
        # The step that it ran ahead must not be charged to the next arm.
        mx.eval([layer.state for layer in self._cache])
        mx.synchronize()
        self._cached = task.prompt + tokens
        return ReplyTiming(
            tokens=tokens,
            prompt_tokens=len(task.prompt),
            cached_tokens=cached,
            first_token_seconds=moments[0] - began,
            decode_seconds=moments[-1] - moments[0],
            waits=waits_between(moments),
        )
