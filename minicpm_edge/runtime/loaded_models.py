"""The models while they are in memory, and the contexts that go with them."""

from pathlib import Path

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
    """On a GPU, MLX keeps freed buffers until memory is nearly full, and each new prompt length adds buffers of new
    sizes.
    """
    if mx.get_cache_memory() > SPARE_BUFFER_BYTES:
        mx.clear_cache()


def clear_memory() -> None:
    mx.synchronize()
    mx.clear_cache()


class LoadedModels:
    def __init__(self, pair: Pair, kernels: Kernels, draft_bits: int, cache_bytes: int, disk_bytes: int) -> None:
        """`disk_bytes` is the budget of a prompt cache's folder."""
        self.identity, self._disk_bytes, self._cache_bytes = pair.identity(kernels, draft_bits), disk_bytes, cache_bytes
        self.stores: dict[Path, Store] = {}
        self.target, self.draft, self._raw = pair.build_in_parts(kernels, draft_bits)
        self.pool = Pool(self.target, self.draft, cache_bytes)
        parts = self.target.parts() | (self.draft.parts() if self.draft else {})
        self.unloaded = {name: arrays_in(part) for name, part in parts.items()}
        self.total_bytes = sum(array.nbytes for part in self.unloaded.values() for array in part)
        self.weight_bytes = 0

    def store(self, folder: CacheFolder) -> Store:
        if folder.path not in self.stores:
            self.stores[folder.path] = Store(folder, self._disk_bytes, self.identity, self._cache_bytes // 2)
        return self.stores[folder.path]

    def load_more(self) -> None:
        """Loads one part of the weights, so that other engines can run in between."""
        name = next(iter(self.unloaded))
        # Read from the disk first. If that happened inside the GPU's work, a slow disk could make the work time out.
        mx.eval(self._raw.pop(name))
        mx.eval(self.unloaded[name])
        self.weight_bytes += sum(array.nbytes for array in self.unloaded.pop(name))
        mx.clear_cache()
