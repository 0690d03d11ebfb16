"""What fits this machine."""

import os
from pathlib import Path

from minicpm_edge.errors import InputError, ModelError
from minicpm_edge.files.control_groups import memory_limits
from minicpm_edge.files.sizes import human_size

DEFAULT_CONTEXT, _LEAST_CONTEXT = 32768, 4096
# The system and the user's other apps keep the rest, or the machine swaps.
_OUR_SHARE = 0.5
_SCRATCH_BYTES = 500_000_000


def physical_memory(root: Path = Path("/")) -> int:
    """The machine's, or less inside a container that has a limit."""
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *memory_limits(root)])


def check_weights_fit(name: str, weight_bytes: int, memory: int) -> None:
    if weight_bytes + _SCRATCH_BYTES > memory:
        raise ModelError(
            f"{name} needs {human_size(weight_bytes + _SCRATCH_BYTES)} of memory, and this machine can give it "
            f'{human_size(memory)}. Use a smaller model, such as `model="4bit"`, and not `precision="float32"`.'
        )


def context_limit(asked: int | None, trained: int, weight_bytes: int, token_bytes: int, memory: int) -> int:
    if asked is None:
        affordable = int(memory * _OUR_SHARE - weight_bytes - _SCRATCH_BYTES) // token_bytes // 1024 * 1024
        # To avoid a tiny context, it may take more than our usual share of the memory, but never more than there is.
        possible = (memory - weight_bytes - _SCRATCH_BYTES) // token_bytes // 256 * 256
        return min(trained, DEFAULT_CONTEXT, max(affordable, min(_LEAST_CONTEXT, possible), 256))
    if asked > trained:
        raise InputError(f"max_context is {asked:,}, but this model's context is {trained:,} tokens. Lower it.")
    return asked
