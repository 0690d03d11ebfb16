"""Takes the calibration text through the model a layer at a time, and rounds each matrix on the inputs that reach it.

Those inputs have passed through the matrices that are already rounded, as they will when the model runs.
"""

from collections.abc import Callable, Generator, Iterator

import mlx.core as mx
import numpy as np

from minicpm_edge.conversion.calibration.gptq import Gptq
from minicpm_edge.conversion.job import ProgressDisplay
from minicpm_edge.conversion.origins import Origin
from minicpm_edge.conversion.writing import TABLES, PackingPlan, plainly_rounded
from minicpm_edge.errors import ModelError
from minicpm_edge.kernels.matrix import Matrix, fuse
from minicpm_edge.kernels.mlx_ops.attention import attend
from minicpm_edge.kernels.mlx_ops.layer import rope

_DAMPING = 0.01
_ROWS_AT_ONCE = 8192
Rounded = tuple[str, Matrix]


class LayerCalibrator:
    def __init__(self, origin: Origin, plan: PackingPlan, samples: list[list[int]]) -> None:
        self._origin, self._config, self._plan = origin, origin.config, plan
        self._ids = mx.array([token for sample in samples for token in sample])
        self._cuts = np.cumsum(list(map(len, samples)))[:-1].tolist()

    def matrices(self, display: ProgressDisplay) -> Iterator[Rounded]:
        embedding, head = TABLES
        x = fuse(list(self._origin.pieces(embedding)))[0].rows(self._ids).astype(mx.float32)  # [tokens, hidden]
        for index in display.track(range(self._config.num_hidden_layers), "Calibrating"):
            x = yield from self._layer(x, f"model.layers.{index}")
        for table in display.track([table for table in TABLES if table in self._plan], "Calibrating the tables"):
            if table == head or self._config.tie_word_embeddings:
                gptq = self._fitted(self._normed(x, "model.norm"), table)
            else:  # The embedding is only looked up, so all its columns count equally.
                gptq = Gptq(np.eye(x.shape[1], dtype=np.float32), 0)
            yield table, self._rounded(table, gptq)

    def _layer(self, x: mx.array, name: str) -> Generator[Rounded, None, mx.array]:
        inputs = self._normed(x, f"{name}.input_layernorm")
        qkv = yield from self._reading(inputs, *(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        inputs = self._by_sample(inputs, lambda rows: self._attention(rows @ qkv.T))
        x = x + inputs @ (yield from self._reading(inputs, f"{name}.self_attn.o_proj")).T
        inputs = self._normed(x, f"{name}.post_attention_layernorm")
        gate_up = yield from self._reading(inputs, f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj")
        inputs = self._by_sample(inputs, lambda rows: _swiglu(*mx.split(rows @ gate_up.T, 2, axis=1)))
        mx.eval(x := x + inputs @ (yield from self._reading(inputs, f"{name}.mlp.down_proj")).T)
        return x

    def _reading(self, inputs: mx.array, *modules: str) -> Generator[Rounded, None, mx.array]:
        """Yields these matrices rounded, and returns them as one, dense."""
        gptq, dense = self._fitted(inputs, modules[0]), []
        for module in modules:
            yield module, (matrix := self._rounded(module, gptq))
            dense.append(matrix.astype(mx.float32).dense())
        return mx.concatenate(dense)

    def _fitted(self, inputs: mx.array, module: str) -> Gptq:
        rows = np.asarray(inputs)
        mx.clear_cache()
        if not np.isfinite(hessian := rows.T @ rows).all():
            raise ModelError(f"The inputs of {module} are not finite, so the weights are damaged. Fetch them again.")
        return Gptq(hessian, _DAMPING)

    def _rounded(self, module: str, gptq: Gptq) -> Matrix:
        packing, dtype, parts = self._plan[module], self._origin.dtype, []
        if not packing:
            return plainly_rounded(self._origin, module, None)
        for piece in self._origin.pieces(module):
            for start in range(0, len(piece.weight), _ROWS_AT_ONCE):
                part = piece.with_arrays([array[start : start + _ROWS_AT_ONCE] for array in piece.arrays])
                parts.append(gptq(np.asarray(part.astype(mx.float32).dense()), packing, dtype))
        return fuse(parts)[0]

    def _normed(self, x: mx.array, module: str) -> mx.array:
        weight = self._origin.array(f"{module}.weight").astype(mx.float32)
        return mx.fast.rms_norm(x, weight, self._config.rms_norm_eps)

    def _by_sample(self, inputs: mx.array, step: Callable[[mx.array], mx.array]) -> mx.array:
        outputs = []
        for rows in mx.split(inputs, self._cuts) if self._cuts else [inputs]:
            outputs.append(step(rows))
            mx.eval(outputs[-1])
        return mx.concatenate(outputs)

    def _attention(self, qkv: mx.array) -> mx.array:
        heads, kv_heads = self._config.num_attention_heads, self._config.num_key_value_heads
        by_head = qkv.reshape(1, len(qkv), -1, self._config.head_dim).swapaxes(1, 2)
        *rotated, values = mx.split(by_head, [heads, heads + kv_heads], axis=1)
        queries, keys = (rope(part, self._config.rope_theta, 0) for part in rotated)
        return attend(queries, keys, values, "causal").swapaxes(1, 2).reshape(len(qkv), -1)


def _swiglu(gate: mx.array, up: mx.array) -> mx.array:
    return gate * mx.sigmoid(gate) * up
