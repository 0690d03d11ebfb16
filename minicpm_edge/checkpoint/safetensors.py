"""Which files hold a folder's weights, and what their headers say. No weight is read here."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from minicpm_edge.checkpoint.configs import ConfigFile, refuse_gguf
from minicpm_edge.errors import ForeignFormatError, ModelError
from minicpm_edge.files.model_files import FETCH_AGAIN
from minicpm_edge.files.sizes import human_size

INDEX = "model.safetensors.index.json"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


class Header(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


def shard_names(folder: Path, listing: Iterable[str], name: str) -> list[str]:
    """The weight files that a folder or repo with this listing needs, present or not."""
    listing = [file for file in listing if "/" not in file and not file.startswith(".")]
    if INDEX in listing:
        index = ConfigFile(folder / INDEX)
        shards = sorted({str(shard) for shard in index.section("weight_map").values()})
        for shard in shards:
            if "/" in shard or "\\" in shard or shard in ("", ".", ".."):
                raise ModelError(f"{index.path} names the shard {shard!r}, outside its folder. {FETCH_AGAIN}")
        # Quantized uploads often keep the index of their sharded source beside a single file.
        stale = "model.safetensors" in listing and not set(shards) & set(listing)
        if shards and not stale:
            return shards
    if "model.safetensors" in listing:
        return ["model.safetensors"]
    if shards := sorted(file for file in listing if file.startswith("model") and file.endswith(".safetensors")):
        return shards
    refuse_gguf(name, listing)
    if any(file.endswith(_PICKLES) for file in listing):
        raise ModelError(
            f'{name} is a pickle checkpoint, which could run code. Save it as safetensors, or use `model="8bit"`.'
        )
    raise ModelError(f"{name} has no model.safetensors. {FETCH_AGAIN}")


def local_shards(folder: Path) -> list[Path]:
    shards = [folder / name for name in shard_names(folder, (file.name for file in folder.iterdir()), str(folder))]
    for shard in shards:
        if not shard.is_file():
            raise ModelError(f"The shard {shard} is missing. {FETCH_AGAIN}")
    return shards


def _damage(path: Path, cause: Exception) -> ModelError:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        return ModelError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in {path.parent}.")
    if start.startswith(b"GGUF"):
        return ForeignFormatError(path, "GGUF")
    size = human_size(path.stat().st_size)
    # In the hub's cache the path is a link, and deleting that would only bring the same file back.
    to_delete = path.resolve() if path.is_symlink() else "it"
    return ModelError(f"{path} is truncated or damaged at {size} ({cause}). Delete {to_delete}. {FETCH_AGAIN}")


def read_headers(shards: list[Path]) -> dict[str, Header]:
    headers: dict[str, Header] = {}
    for path in shards:
        try:
            with safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118  (not a dict)
                    if name in headers:
                        raise ModelError(f"{path} repeats the tensor {name} of another shard. {FETCH_AGAIN}")
                    tensor = file.get_slice(name)
                    headers[name] = Header(tensor.get_dtype(), tuple(tensor.get_shape()))
        except SafetensorError as cause:
            raise _damage(path, cause) from None
    return headers
