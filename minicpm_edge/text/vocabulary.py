"""Every token's bytes, for grammars and for healing a cut token. It is made on first use."""

import re
import threading
from bisect import bisect_left
from collections.abc import Iterable
from concurrent.futures import Future
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from minicpm_edge.errors import InputError
from minicpm_edge.text.tokenizer import Tokenizer

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level BPE writes each byte as a printable character.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_MAX_HEALED = 4
_LAYOUT = re.compile(rb"[^\w\x80-\xff]+")


def entry_bytes(entry: str) -> bytes:
    """The bytes of a token that is only a part of a character, and so cannot be decoded."""
    if fallback := re.fullmatch("<0x([0-9A-F]{2})>", entry):
        return bytes.fromhex(fallback[1])
    return bytes(_BYTE_OF[letter] for letter in takewhile(_BYTE_OF.__contains__, entry))


class Vocabulary:
    """It has the attributes that llguidance's `TokenizerWrapper` asks for."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_ids: Iterable[int]) -> None:
        self._tokenizer, self.size = tokenizer, size
        self.end_ids = frozenset(token for token in end_ids if token < size)
        self.bos_token_id = None
        self._building = threading.Lock()

    @cached_property
    def tokens(self) -> list[bytes]:
        # Each token is decoded after a letter, because some decoders drop a space at the start of a text.
        letter = self._tokenizer.encode("a")[-1]
        skip = len(self._tokenizer.decode([letter]))
        texts = self._tokenizer.decode_each([[letter, token] for token in range(self.size)])
        found = [
            entry_bytes(self._tokenizer.entry(t)) if "\ufffd" in text else text[skip:].encode()
            for t, text in enumerate(texts)
        ]
        # A first byte of 0xff tells llguidance that a token matches no text.
        special = self._tokenizer.control_ids | self.end_ids
        return [b"\xff<[%d]>" % token if token in special or not data else data for token, data in enumerate(found)]

    @cached_property
    def layout(self) -> np.ndarray:
        """A bit for each token, low bit first: whether it is only whitespace and punctuation."""
        return np.packbits([bool(_LAYOUT.fullmatch(token)) for token in self.tokens], bitorder="little")

    @property
    def eos_token_id(self) -> int:
        return min(self.end_ids)

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    @cached_property
    def _for_grammars(self) -> Any:
        from llguidance import LLTokenizer, TokenizerWrapper

        if not self.end_ids:
            raise InputError("This model has no token that ends a reply, so none can be constrained to a grammar.")
        return LLTokenizer(TokenizerWrapper(self), n_vocab=self.size, eos_token=sorted(self.end_ids))

    def start_compiling(self, grammar: str) -> "Future[Any]":
        from minicpm_edge.text.grammars.limits import on_a_deep_stack

        return on_a_deep_stack(lambda: self._compile(grammar))

    def _compile(self, grammar: str) -> Any:
        from llguidance import LLMatcher

        with self._building:
            tokenizer = self._for_grammars
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            complaint = " ".join(matcher.get_error().split())[:300]
            raise InputError(f"No reply can be constrained to this schema or grammar ({complaint}). Simplify it.")
        return matcher

    @cached_property
    def _sorted(self) -> list[int]:
        return sorted(range(self.size), key=self.tokens.__getitem__)

    def starting_with(self, start: bytes) -> list[int]:
        first, last = (
            bisect_left(self._sorted, edge, key=self.tokens.__getitem__) for edge in (start, start + b"\xff")
        )
        return self._sorted[first:last]

    def starts_of(self, data: bytes) -> list[int]:
        """The tokens that `data` starts with."""
        found = []
        for end in range(1, len(data) + 1):
            at = bisect_left(self._sorted, data[:end], key=self.tokens.__getitem__)
            if at == self.size or not self.tokens[self._sorted[at]].startswith(data[:end]):
                break
            while at < self.size and self.tokens[self._sorted[at]] == data[:end]:
                found.append(self._sorted[at])
                at += 1
        return found

    def cut_token(self, ids: list[int]) -> int:
        """How many of the last ids may be the start of one longer token, and so should be chosen again."""
        for count in range(min(_MAX_HEALED, len(ids)), 0, -1):
            tail = b"".join(self.tokens[token] for token in ids[-count:])
            whole = tail.decode(errors="ignore").encode() == tail
            if whole and any(len(self.tokens[token]) > len(tail) for token in self.starting_with(tail)):
                return count
        return 0
