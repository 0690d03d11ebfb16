"""How far a converted target's predictions are from its source's. One layer is in memory at a time."""

from pathlib import Path

import mlx.core as mx
import numpy as np

from minicpm_edge.checkpoint.adapters import Adapter
from minicpm_edge.checkpoint.inspection import Checkpoint
from minicpm_edge.checkpoint.weights import Weights
from minicpm_edge.conversion.job import ProgressDisplay
from minicpm_edge.models.config import TargetConfig
from minicpm_edge.models.layer import read_layer
from minicpm_edge.text.tokenizer import Tokenizer

_TEXTS = {"English": "english.txt", "Chinese": "chinese.txt", "Code": "code.txt"}
_MAX_TOKENS = 384
_HEAD_ROWS = 8192


def _final_hidden(
    stored: Checkpoint[TargetConfig], adapter: Adapter | None, texts: list[list[int]], display: ProgressDisplay
) -> mx.array:
    """[tokens of all texts, hidden], in float32, so that only the weights differ between two models."""
    config = stored.config
    table = Weights(stored, dtype=mx.float32 if stored.packing else None, adapter=adapter).matrix
    embedding = table("model.embed_tokens")
    states = [embedding.rows(mx.array(ids)).astype(mx.float32) for ids in texts]
    del table, embedding
    for index in display.track(range(config.num_hidden_layers), "Comparing"):
        # Opened anew for each layer, since a tensor once read lives as long as its opener.
        weights = Weights(stored, as_float32=True, adapter=adapter)
        layer = read_layer(config, weights, f"model.layers.{index}")
        states = [layer(x, mask=mx.tri(len(x), len(x), 0, dtype=mx.bool_)) for x in states]
        mx.eval(states)
        mx.clear_cache()
    norm = Weights(stored, as_float32=True).array("model.norm.weight")
    return mx.fast.rms_norm(mx.concatenate(states), norm, config.rms_norm_eps)


def _log_probabilities(stored: Checkpoint[TargetConfig], adapter: Adapter | None, hidden: mx.array) -> mx.array:
    head = Weights(stored, adapter=adapter).matrix(
        "model.embed_tokens" if stored.config.tie_word_embeddings else "lm_head"
    )
    lora, head = head.lora, head._replace(lora=None)
    pieces = []
    for start in range(0, stored.config.vocab_size, _HEAD_ROWS):
        part = head.with_arrays([array[start : start + _HEAD_ROWS] for array in head.arrays])
        pieces.append(hidden @ part.astype(mx.float32).dense().T)
        mx.eval(pieces[-1])
    logits = mx.concatenate(pieces, axis=1)
    if lora:
        logits += hidden @ lora[0].T @ lora[1].T
    return logits - mx.logsumexp(logits, axis=1, keepdims=True)


def compare(
    source: Checkpoint[TargetConfig],
    converted: Checkpoint[TargetConfig],
    tokenizer: Tokenizer,
    display: ProgressDisplay,
    adapter: Adapter | None = None,
) -> dict[str, dict[str, float]]:
    """For each built-in text, the mean KL(source || converted) in nats, and how often the best tokens agree.

    The `adapter` is applied to the source, since the converted model has it merged in.
    """
    passages = [(Path(__file__).parent / "texts" / file).read_text(encoding="utf-8") for file in _TEXTS.values()]
    texts = [(tokenizer.opening() + tokenizer.encode(passage))[:_MAX_TOKENS] for passage in passages]
    cuts = np.cumsum([len(ids) for ids in texts])[:-1].tolist()
    models = (source, adapter), (converted, None)
    before, after = (mx.split(_final_hidden(*model, texts, display), cuts) for model in models)
    figures = {}
    for name, exact, rounded in zip(_TEXTS, before, after, strict=True):
        p, q = np.asarray(_log_probabilities(*models[0], exact)), np.asarray(_log_probabilities(*models[1], rounded))
        figures[name] = {
            "tokens": len(p),
            "kl_divergence": round(float(np.einsum("tv,tv->t", np.exp(p), p - q).mean()), 6),
            "top1_agreement": round(float((p.argmax(axis=1) == q.argmax(axis=1)).mean()), 4),
        }
        del p, q
        mx.clear_cache()
    return figures
