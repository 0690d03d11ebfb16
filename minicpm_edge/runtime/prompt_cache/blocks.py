"""A context on disk is a chain of blocks.

Each block's name is made from the previous block's and from its own tokens.
"""

import hashlib
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load, save

from minicpm_edge.prefixes import common_prefix
from minicpm_edge.runtime.prompt_cache.folder import BLOCK, CacheFolder

VERSION = 2
BLOCK_TOKENS = 128


class Link(NamedTuple):
    name: str
    start: int
    tokens: list[int]
    ends_its_context: bool = False  # set only on the last link of a stored prefix

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def chain(identity: str, tokens: list[int]) -> Iterator[Link]:
    """`identity` holds all that the cached values depend on besides the tokens."""
    parent = _digest(f"{VERSION}/{identity}".encode(errors="backslashreplace"))
    for start in range(0, len(tokens), BLOCK_TOKENS):
        own = tokens[start : start + BLOCK_TOKENS]
        name = _digest(parent.encode() + np.array(own, "<u4").tobytes())
        yield Link(f"{parent}-{name}{BLOCK}", start, own)
        parent = name


def siblings(folder: CacheFolder, names: set[str], link: Link) -> Iterator[Link]:
    """The stored blocks that follow the same tokens as this one."""
    parent = link.name.partition("-")[0]
    for name in [name for name in names if name.startswith(parent)]:
        try:
            with safe_open(folder.path / name, framework="numpy") as file:
                tokens = [int(token) for token in file.get_tensor("tokens")[:BLOCK_TOKENS]]
        except Exception:  # Whatever is wrong with it, it can be computed again.
            folder.remove([name])
        else:
            yield Link(name, link.start, tokens)


def stored_prefix(folder: CacheFolder, identity: str, tokens: list[int]) -> list[Link]:
    """The blocks that hold the start of these tokens, the last of them perhaps only in part."""
    names, found = set(folder.names(BLOCK)), list[Link]()
    for link in chain(identity, tokens):
        if link.name not in names:
            others = [(common_prefix(other.tokens, link.tokens), other) for other in siblings(folder, names, link)]
            length, other = max(others, default=(0, link))
            if length:
                return [*found, Link(other.name, link.start, link.tokens[:length], length == len(other.tokens))]
            return found
        found.append(link._replace(ends_its_context=len(link.tokens) < BLOCK_TOKENS))
    return found


def up_to(links: list[Link], end: int) -> list[Link]:
    return [link._replace(tokens=link.tokens[: end - link.start]) for link in links if link.start < end]


def _checksum(name: str, tensors: dict[str, np.ndarray]) -> int:
    """It covers the name too, so that one block cannot be taken for another."""
    checksum = zlib.crc32(name.encode())
    for key in sorted(tensors):
        checksum = zlib.crc32(
            tensors[key].data, zlib.crc32(f"{key}{tensors[key].dtype}{tensors[key].shape}".encode(), checksum)
        )
    return checksum


def packed(link: Link, caches: list[np.ndarray]) -> bytes:
    tensors = {"tokens": np.array(link.tokens, np.uint32)} | dict(zip(("target", "draft"), caches, strict=False))
    return save(tensors | {"checksum": np.array([_checksum(link.name, tensors)], np.uint32)}, {"version": str(VERSION)})


def read(folder: CacheFolder, link: Link) -> list[np.ndarray] | None:
    """The block's caches. If the block is not exactly what was written, this deletes it and returns None."""
    try:
        tensors = load((folder.path / link.name).read_bytes())
        whole = tensors.pop("checksum").tolist() == [_checksum(link.name, tensors)]
        if whole and tensors["tokens"][: len(link.tokens)].tolist() == link.tokens:
            return [tensors[key] for key in ("target", "draft") if key in tensors]
    except Exception:  # Whatever is wrong with it, it can be computed again.
        pass
    folder.remove([link.name])
    return None
