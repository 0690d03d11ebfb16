"""Text to ids, where only a template may write control tokens; and ids to text, as they come."""

import re
from collections.abc import Sequence
from pathlib import Path

import tokenizers
from tokenizers.decoders import DecodeStream

from minicpm_edge.errors import ModelError
from minicpm_edge.files import MAX_JSON_BYTES, read_text


class Tokenizer:
    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise ModelError(f"{path.parent} has no tokenizer.json. Copy it from the model's original repo.")
        source = read_text(path, MAX_JSON_BYTES, ModelError)
        if source.startswith("version https://git-lfs"):
            raise ModelError(f"{path} is a Git LFS pointer. Run `git lfs pull` in {path.parent}.")
        try:
            self._full = tokenizers.Tokenizer.from_str(source)
        except Exception as cause:  # The library raises nothing narrower.
            raise ModelError(f"{path} is damaged ({cause}). Download the model again.") from None
        self._full.no_truncation()
        self._full.no_padding()
        # The same model with no added tokens: the only one that users' text goes through.
        self._plain = tokenizers.Tokenizer(self._full.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(self._full, stage) is not None:
                setattr(self._plain, stage, getattr(self._full, stage))
        added = self._full.get_added_tokens_decoder()
        self.added = {token.content: token_id for token_id, token in added.items()}
        self._control_ids = {token_id for text, token_id in self.added.items() if _is_control(text)}
        self._find_added = _any_of(list(self.added))
        self._strips = {token.content: (token.lstrip, token.rstrip) for token in added.values()}
        self._find_control = _starts_of(list(filter(_is_control, self.added)))
        self.size = max(self._plain.get_vocab_size(), max(added, default=0) + 1)

    def shield(self, text: str, mark: str) -> str:
        """Break up whatever spells a control token with `mark`, which `encode_rendered` takes out again."""
        return self._find_control.sub(lambda match: match[0] + mark, text)

    def encode(self, text: str) -> list[int]:
        """Text as text: no added token comes of it."""
        ids: list[int] = self._plain.encode(text, add_special_tokens=False).ids
        if self._control_ids.isdisjoint(ids):
            return ids
        # A control token can also be an ordinary entry of the vocabulary.
        return [part for token in ids for part in (self._spell(token) if token in self._control_ids else [token])]

    def _spell(self, token: int) -> list[int]:
        letters = self._full.id_to_token(token) or ""
        return [piece.id for letter in letters for piece in self._full.model.tokenize(letter)]

    def encode_rendered(self, rendered: str, mark: str | None = None) -> list[int]:
        """A template's output, in which the added tokens that are not shielded are meant."""
        pieces = self._find_added.split(rendered)  # text, token, text, ..., text
        ids: list[int] = []
        for index in range(0, len(pieces), 2):
            text, following = pieces[index], pieces[index + 1 : index + 2]
            if index and self._strips[pieces[index - 1]][1]:
                text = text.lstrip()
            if following and self._strips[following[0]][0]:
                text = text.rstrip()
            ids += self.encode(text.replace(mark, "") if mark else text)
            ids += [self.added[token] for token in following]
        return ids

    def opening(self) -> list[int]:
        """What the tokenizer itself puts before plain text: the BOS, if it has one."""
        encoding = self._full.encode("a")
        return list(encoding.ids[: encoding.special_tokens_mask.index(0)])

    def decode(self, ids: Sequence[int]) -> str:
        # Tool tags are special tokens, which the default would erase.
        return str(self._full.decode(ids, skip_special_tokens=False))

    def step(self, stream: DecodeStream, token: int) -> str:
        return stream.step(self._full, token) or ""


def _is_control(token: str) -> bool:
    return len(token) > 1 and not token.isspace()


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    return re.compile("(" + ("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)") + ")")


def _starts_of(tokens: list[str]) -> re.Pattern[str]:
    """The first character of each occurrence, overlaps included. Testing it first spares trying hundreds of tokens."""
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
