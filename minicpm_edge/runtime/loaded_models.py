"""The models while they are in memory, and the contexts that go with them."""

import mlx.core as mx

from minicpm_edge.checkpoint.memory import physical_memory
from minicpm_edge.checkpoint.pair import Pair
from minicpm_edge.kernels.interface import Kernels
from minicpm_edge.kernels.matrix import arrays_in
from minicpm_edge.kernels.mlx_ops.kernels import on_gpu
from minicpm_edge.runtime.pool import Pool
from minicpm_edge.runtime.prompt_cache.folder import CacheFolder
from minicpm_edge.runtime.prompt_cache.store import Store

SPARE_BUFFER_BYTES = 256_000_000


def usable_memory() -> int:
    """A GPU may use only a part of the machine's memory."""
    return int(mx.device_info().get("max_recommended_working_set_size", 0) if on_gpu() else 0) or physical_memory()


def trim_spare_buffers() -> None:
    """On a GPU, MLX keeps freed buffers until memory is nearly full, and prompts of new lengths free new sizes."""
    if mx.get_cache_memory() > SPARE_BUFFER_BYTES:
        mx.clear_cache()


def clear_memory() -> None:
    mx.synchronize()
    mx.clear_cache()


class LoadedModels:
    def __init__(
        self, pair: Pair, kernels: Kernels, draft_bits: int, cache_bytes: int, disk: tuple[CacheFolder, int] | None
    ) -> None:
        """`disk` is the prompt cache's folder and its budget."""
        self.store = Store(*disk, pair.identity(kernels, draft_bits), cache_bytes // 2) if disk else None
        self.target, self.draft, self._raw = pair.build_in_parts(kernels, draft_bits)
        self.pool = Pool(self.target, self.draft, cache_bytes)
        parts = self.target.parts() | (self.draft.parts() if self.draft else {})
        self.unloaded = {name: arrays_in(part) for name, part in parts.items()}
        self.total_bytes = sum(array.nbytes for part in self.unloaded.values() for array in part)
        self.weight_bytes = 0

    def load_more(self) -> None:
        """One part of the weights, so that other engines get their turns in between."""
        name = next(iter(self.unloaded))
        # From the disk first. Read inside the GPU's work, a slow disk can make that work time out.
        mx.eval(self._raw.pop(name))
        mx.eval(self.unloaded[name])
        self.weight_bytes += sum(array.nbytes for array in self.unloaded.pop(name))
        mx.clear_cache()
