"""Tokenizes prompts that continue earlier ones. No turn is tokenized twice, and a reply keeps the ids that it was
written in.

Any thread may use this. Each change is one operation on a dict, so it needs no lock.
"""

import hashlib
import json
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from minicpm_edge.prefixes import common_prefix
from minicpm_edge.text.prompt.messages import Message
from minicpm_edge.text.prompt.template import Template
from minicpm_edge.text.reply.splitter import END_THINK
from minicpm_edge.text.tokenizer import Tokenizer
from minicpm_edge.text.values import exactly

_MAX_ENTRIES, _MAX_REPLIES = 32, 4096


class _ReplyIds(NamedTuple):
    think: bool
    ids: "array[int]"


class _CacheEntry(NamedTuple):
    tools: str
    messages: list[Any]  # up to and including a reply
    ids: "array[int]"
    ends: list[tuple[int, int]]  # after some of its replies, the counts of messages and of ids


def _hashed(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=12).hexdigest()


def _key(before: Message, reply: Message) -> str:
    """Clients trim a reply, so the key ignores outer whitespace.

    A reply that comes back without its reasoning gets another key.
    """
    said = [before["content"], reply["content"].strip(), reply["reasoning_content"].strip(), reply.get("tool_calls")]
    return _hashed(said)


def _remember(memory: OrderedDict[Any, Any], key: Any, value: Any, most: int) -> None:
    memory.pop(key, None)
    memory[key] = value
    with suppress(KeyError):
        while len(memory) > most:
            memory.popitem(last=False)


def _replies(messages: Sequence[Message], start: int = 1) -> list[int]:
    return [at for at in range(max(start, 1), len(messages)) if messages[at]["role"] == "assistant"]


class TokenizationCache:
    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer
        self._recent: OrderedDict[int, _CacheEntry] = OrderedDict()
        self._tools: OrderedDict[str, list[Any]] = OrderedDict()
        self._reply_ids: OrderedDict[str, _ReplyIds] = OrderedDict()

    def clear(self, reply_ids: bool = False) -> None:
        """The replies' token ids usually stay, because other chats need theirs to find their KV caches."""
        self._recent.clear()
        if reply_ids:
            self._reply_ids.clear()
            self._tools.clear()

    def note_reply(self, before: Message, reply: Message, think: bool, ids: Sequence[int]) -> None:
        _remember(self._reply_ids, _key(before, reply), _ReplyIds(think, array("I", ids)), _MAX_REPLIES)

    def encode(self, messages: list[Message], tools: list[Any], think: bool) -> list[int]:
        goes_on = any(message["role"] == "assistant" for message in reversed(messages))
        tools = self._as_first_sent(tools, messages, goes_on)
        if not goes_on or not self._template.turns_are_independent:
            return self._template.encode(messages, tools, think)
        exact = list(map(exactly, messages))
        known, ends = self._longest_known(exact, repr(tools))
        count, length = ends[-1] if ends else (0, 0)
        ids = known.ids[:length] if known else array("I")

        def up_to(end: int, think: bool) -> list[int]:
            if count:
                return self._template.encode_after_reply(messages[count:end], think)
            return self._template.encode(messages[:end], tools, think)

        replies = _replies(messages, count)
        for at in replies:
            if written := self._reply_ids.get(_key(messages[at - 1], messages[at])):
                ids.extend([*up_to(at, written.think), *written.ids])
                count = at + 1
                ends.append((count, len(ids)))
        ids.extend(up_to(len(messages), think))
        if replies:
            if count <= replies[-1]:
                count, rest = replies[-1] + 1, self._template.encode_after_reply(messages[replies[-1] + 1 :], think)
                ends += [(count, len(ids) - len(rest))] if ids[-len(rest) :].tolist() == rest else []
            if known and ends[: len(known.ends)] == known.ends:
                self._recent.pop(id(known), None)
            longer = _CacheEntry(repr(tools), exact[:count], ids, ends)
            _remember(self._recent, id(longer), longer, _MAX_ENTRIES)
        return ids.tolist()

    def _as_first_sent(self, tools: list[Any], messages: list[Message], goes_on: bool) -> list[Any]:
        """The tools in the order of their first request.

        Swift and Go shuffle a map's keys, which would make every turn's prompt new.
        """
        if not tools:
            return tools
        question = next((message["content"] for message in messages if message["role"] == "user"), "")
        key = _hashed([question, sorted(tools, key=lambda tool: tool["function"]["name"])])
        tools = self._tools.get(key, tools) if goes_on else tools
        _remember(self._tools, key, tools, _MAX_ENTRIES)
        return tools

    def _longest_known(self, messages: list[Any], tools: str) -> tuple[_CacheEntry | None, list[tuple[int, int]]]:
        best: tuple[_CacheEntry | None, list[tuple[int, int]]] = None, []
        for known in list(self._recent.values()):
            same = common_prefix(known.messages, messages) if known.tools == tools else 0
            ends = [end for end in known.ends if end[0] <= same]
            if ends and ends[-1][0] >= (best[1][-1][0] if best[1] else 0):
                best = known, ends
        return best

    def unusual_reply_ids(self, messages: list[Message]) -> dict[str, list[Any]]:
        """The ids of replies that the tokenizer would split differently.

        A saved chat stores them, to resume with the same ids.
        """
        found = {}
        for at in _replies(messages):
            written = self._reply_ids.get(key := _key(messages[at - 1], messages[at]))
            if written and written.ids.tolist() != self._tokenizer.encode(messages[at]["content"]):
                found[key] = [written.think, " ".join(map(str, written.ids))]
        return found

    def restore_reply_ids(self, messages: list[Message], saved: Any) -> None:
        """A file may have been edited, or be another model's. Only ids that decode to its own text are taken."""
        for at in _replies(messages) if isinstance(saved, dict) and saved else ():
            with suppress(KeyError, TypeError, ValueError, AttributeError, OverflowError):
                reply = messages[at]
                think, numbers = saved[_key(messages[at - 1], reply)]
                ids = list(map(int, numbers.split()))
                parts = self._tokenizer.decode(ids).split(END_THINK, 1 if think else 0)
                wanted = [reply["reasoning_content"], reply["content"]][not think :]
                control = [
                    token for token in ids if token in self._tokenizer.control_ids or token >= self._tokenizer.size
                ]
                if [part.strip() for part in parts] == [part.strip() for part in wanted] and control in (
                    [],
                    ([self._tokenizer.added.get(END_THINK)] if think else []),
                ):
                    self.note_reply(messages[at - 1], reply, bool(think), ids)
