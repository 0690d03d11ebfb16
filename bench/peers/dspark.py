"""mlx-dspark's own loop."""

import importlib
import tempfile
import time
from typing import Any, Self

import mlx.core as mx


class Dspark:
    def __init__(self, target: str, draft: str, precision: str) -> None:
        from mlx_dspark import load

        self.target, self.tokenizer = load.load_target(target)
        self.drafter, _ = load.load_drafter(draft, quantize=precision == "native")
        if precision == "float32":
            from mlx_lm.utils import dequantize_model

            self.target.model.set_dtype(mx.float32)
            dequantize_model(self.target.model)
            self.drafter.set_dtype(mx.float32)
        mx.eval(self.target.model.parameters(), self.drafter.parameters())
        self._names = {"target_repo": target, "drafter_repo": draft}
        self._controller = None

    def tuned(self) -> Self:
        """What its own command line does before it generates."""
        if mx.default_device().type != mx.gpu:
            return self
        tuning = importlib.import_module("mlx_dspark.calibrate")
        target_repo = self._names["target_repo"]
        self.drafter.ctx_window = 4096
        tuning.apply_small_m(self.target, self.drafter, **self._names)
        tuning.apply_sdpa_split(self.target, target_repo=target_repo)
        tuning.apply_multirow_attn(self.target, self.drafter)
        tuning.apply_wide_gemm(self.target, self.drafter, target_repo=target_repo)
        tuning.apply_cpu_split(self.target, self.drafter, target_repo=target_repo)
        return self

    def _auto_cap(self) -> Any:
        from mlx_dspark.calibrate import calibrate

        if self._controller is None:
            with tempfile.TemporaryDirectory() as fresh:
                self._controller = calibrate(
                    self.target, self.drafter, mode="dspark", cache_dir=fresh, verbose=False, **self._names
                )
        return self._controller

    def generate(self, task: dict[str, Any], on_round: Any) -> Any:
        from mlx_dspark.generate import speculative_generate

        auto = task["cap"] == "auto"
        return speculative_generate(
            self.target,
            self.tokenizer,
            self.drafter,
            prompt_ids=task["prompt"],
            max_new_tokens=task["max_tokens"],
            max_draft_tokens=None if auto else int(task["cap"]),
            cap_controller=self._auto_cap() if auto else None,
            lookup_drafts=task["copies"],
            temperature=task["sampling"]["temperature"],
            top_p=task["sampling"]["top_p"],
            seed=task["seed"],
            on_round=on_round,
        )

    def time(self, task: dict[str, Any]) -> dict[str, Any]:
        """Its own rates count the prefill's token, so they are not used. Tokens past the budget count for it."""
        if task["cap"] == "auto":
            self._auto_cap()
        moments: list[float] = []
        result = self.generate(task, lambda **_: moments.append(time.perf_counter()))
        ended = time.perf_counter()
        mx.synchronize()
        first = ended - result.seconds + result.prefill_seconds
        return {
            "tokens": result.token_ids,
            "prompt_tokens": len(task["prompt"]),
            "first_token_seconds": result.prefill_seconds,
            "decode_seconds": moments[-1] - first if moments else 0.0,
        }
