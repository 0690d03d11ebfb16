"""mlx-vlm's own `generate_step`, with the draft. It is spared detokenizing."""

from pathlib import Path
from time import perf_counter
from typing import Any

import mlx.core as mx
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.quantized import quantize


class Vlm:
    def __init__(self, target: str, draft: str, precision: str) -> None:
        from mlx_lm.utils import dequantize_model
        from mlx_vlm.speculative.drafters import load_drafter
        from mlx_vlm.utils import load_model

        self._target, (self._draft, self._kind) = load_model(Path(target)), load_drafter(draft)
        if precision == "float32":
            self._target.set_dtype(mx.float32)
            dequantize_model(self._target)
            self._draft.set_dtype(mx.float32)
        else:  # As ours and mlx-dspark's are.
            quantize(self._draft, class_predicate=lambda _, part: isinstance(part, Linear) and len(part.weight) > 1)
        mx.eval(self._target.parameters(), self._draft.parameters())

    def time(self, task: dict[str, Any]) -> dict[str, Any]:
        from mlx_vlm.generate import generate_step

        tokens, moments, began = [], [], perf_counter()
        for token, _ in generate_step(
            mx.array([task["prompt"]]),
            self._target,
            None,
            None,
            max_tokens=task["max_tokens"],
            temperature=0,
            draft_model=self._draft,
            draft_kind=self._kind,
            draft_block_size=None if task["cap"] == "auto" else int(task["cap"]) + 1,
        ):
            tokens.append(int(token))
            moments.append(perf_counter())
            if tokens[-1] in task["end_ids"]:
                break
        mx.synchronize()
        timing = {"first_token_seconds": moments[0] - began, "decode_seconds": moments[-1] - moments[0]}
        return {"tokens": tokens, "prompt_tokens": len(task["prompt"])} | timing
