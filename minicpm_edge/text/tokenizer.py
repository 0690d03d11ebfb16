"""Text to ids, where only a template may write control tokens; and ids to text, as they come."""

import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.decoders import DecodeStream

from minicpm_edge.errors import ModelError
from minicpm_edge.files.model_files import read_model_text

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")
_WORDS = re.compile(r"[\w\s'-]+|.", re.DOTALL)


class Tokenizer:
    def __init__(self, path: Path, declared: Mapping[int, Mapping[str, Any]] | None = None) -> None:
        """`declared` are the added tokens that the folder's other files name, by id."""
        if not path.exists():
            raise ModelError(f"{path.parent} has no tokenizer.json. Copy it from the model's original repo.")
        source = read_model_text(path)
        if source.startswith("version https://git-lfs"):
            raise ModelError(f"{path} is a Git LFS pointer. Run `git lfs pull` in {path.parent}.")
        try:
            self._full = tokenizers.Tokenizer.from_str(source)
        except Exception as cause:  # The library raises nothing narrower.
            raise ModelError(f"{path} is damaged ({cause}). Download the model again.") from None
        self._full.no_truncation()
        self._full.no_padding()
        self._add_declared(declared or {}, path)
        added = self._full.get_added_tokens_decoder()
        self.added = {token.content: token_id for token_id, token in added.items()}
        control = [token.content for token in added.values() if _is_control(token)]
        self.control_ids = frozenset(self.added[text] for text in control)
        # A random run of letters. No text contains it, and a template's quoting and escaping leave it unchanged.
        self._mark = "".join(secrets.choice("bcdfghjklmnpqrstvwxz") for _ in range(24))
        self._aliases = {
            text: f"{text[0]}{self._mark}{index}{self._mark}{text[-1]}" for index, text in enumerate(control)
        }
        self._reader, self._true_ids = self._with_aliases(added)
        self._find_control, self._find_starts = _any_of(control), _starts_of(control)
        self.size = max(self._full.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)

    def _add_declared(self, declared: Mapping[int, Mapping[str, Any]], path: Path) -> None:
        known = self._full.get_added_tokens_decoder()
        for token_id, token in sorted(declared.items()):
            if token_id not in known:
                flags = {"normalized": not token.get("special")} | {
                    k: bool(token[k]) for k in (*_FLAGS, "special") if k in token
                }
                self._full.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
                if self._full.token_to_id(token["content"]) != token_id:
                    raise ModelError(
                        f"{path} and its config disagree on the id of {token['content']}. Download the model again."
                    )

    def _with_aliases(self, added: Mapping[int, Any]) -> tuple[Any, dict[int, int]]:
        """A copy of the tokenizer whose control tokens have random names that no text can contain, and the true ids of
        those tokens.
        """
        reader = tokenizers.Tokenizer(self._full.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(self._full, stage) is not None:
                setattr(reader, stage, getattr(self._full, stage))
        names = {token_id: self._aliases.get(token.content, token.content) for token_id, token in added.items()}
        flags = {token_id: {flag: getattr(token, flag) for flag in _FLAGS} for token_id, token in added.items()}
        reader.add_tokens([tokenizers.AddedToken(names[token_id], **flags[token_id]) for token_id in added])
        return reader, {reader.token_to_id(name) or 0: token_id for token_id, name in names.items()}

    def shield(self, text: str) -> str:
        """Marks text that looks like a control token, so that `encode_rendered` encodes it as ordinary text."""
        return self._find_starts.sub(lambda match: f"{match[0]}{self._mark}_", text)

    def encode(self, text: str) -> list[int]:
        """Encodes plain text. The result never has a control token."""
        # Unlike `encode`, the batch call lets other threads run.
        ids: list[int] = self._reader.encode_batch_fast([text], add_special_tokens=False)[0].ids
        if self._true_ids.keys().isdisjoint(ids) and self.control_ids.isdisjoint(ids):
            return ids
        return [part for token in ids for part in self._meant(token)]

    def _meant(self, token: int) -> list[int]:
        if token in self._true_ids or token not in self.control_ids:
            return [self._true_ids.get(token, token)]
        # A control token can also be an ordinary entry of the vocabulary. It is then replaced with shorter tokens.
        letters = self._full.id_to_token(token) or ""
        return [piece.id for letter in letters for piece in self._full.model.tokenize(letter)]

    def encode_rendered(self, rendered: str) -> list[int]:
        """Encodes a template's output. Control tokens that are not shielded become real control tokens."""
        pieces = self._find_control.split(rendered)  # text, token, text, ..., text
        pieces[::2] = [text.replace(f"{self._mark}_", "") for text in pieces[::2]]
        pieces[1::2] = [self._aliases[token] for token in pieces[1::2]]
        return self.encode("".join(pieces))

    def opening(self) -> list[int]:
        """What the tokenizer itself puts before plain text: the BOS, if it has one."""
        encoding = self._full.encode("a")
        return list(encoding.ids[: encoding.special_tokens_mask.index(0)])

    def decode(self, ids: Sequence[int]) -> str:
        # Tool tags are special tokens, which the default would erase.
        return str(self._full.decode(ids, skip_special_tokens=False))

    def decode_each(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return list(self._full.decode_batch(sequences, skip_special_tokens=False))

    def entry(self, token: int) -> str:
        """The token as the vocabulary file writes it."""
        return str(self._full.id_to_token(token) or "")

    def step(self, stream: DecodeStream, token: int) -> str:
        return stream.step(self._full, token) or ""


def _is_control(token: Any) -> bool:
    """Words and runs of space that were added to the vocabulary are ordinary text."""
    return (
        len(token.content) > 1
        and not token.content.isspace()
        and (token.special or not _WORDS.fullmatch(token.content))
    )


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    return re.compile("(" + ("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)") + ")")


def _starts_of(tokens: list[str]) -> re.Pattern[str]:
    """A pattern for the first character of each token's occurrences, overlaps included.

    Testing that character first avoids trying hundreds of tokens.
    """
    return re.compile(f"(?={_any_of(list({token[0] for token in tokens})).pattern})(?={_any_of(tokens).pattern})(?s:.)")


class Detokenizer:
    """Its pieces join to exactly the whole decode, and none of them splits a character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._stream = DecodeStream(skip_special_tokens=False)
        self._ids: list[int] = []
        self._given = 0

    def add(self, token: int) -> str:
        self._ids.append(token)
        piece = self._tokenizer.step(self._stream, token)
        self._given += len(piece)
        return piece

    def flush(self) -> str:
        return self._tokenizer.decode(self._ids)[self._given :]
