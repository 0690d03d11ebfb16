"""Decides which parts of a long chat go into the prompt.

Old turns are left out first, and a file only if it cannot fit.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Set
from functools import cache
from typing import NamedTuple

from minicpm_edge.limits import MAX_CHARACTERS_PER_TOKEN
from minicpm_edge.text.prompt.attachments import compose, split_message
from minicpm_edge.text.prompt.messages import Message

# No template spends fewer tokens than this on a message.
LEAST_TOKENS = 2
# A message with more characters than this was piped or pasted, so it is treated as a file.
_LONG_TEXT = 8000
_MAX_REMEMBERED = 32

# It returns no tokens for messages that are too large to tokenize.
EncodeMessages = Callable[[list[Message]], list[int]]


def characters_in(message: Message) -> int:
    """It bounds the message's tokens without tokenizing it."""
    calls = len(repr(message["tool_calls"])) if "tool_calls" in message else 0
    text = len(message["content"]) + len(message.get("reasoning_content", ""))
    return text + calls + LEAST_TOKENS * MAX_CHARACTERS_PER_TOKEN


class PromptLimits(NamedTuple):
    """The most tokens that a prompt may have before old turns are left out, and before a file is."""

    turns: int
    files: int

    @classmethod
    def of(cls, context: int, max_tokens: int | None, think: bool) -> "PromptLimits":
        is_limited = max_tokens is not None and max_tokens < context
        reply = min(max_tokens or 0, context // 4) if is_limited else context // (8 if think else 16)
        return cls(context - max(reply, 1), context - max(min(reply, context // 64), 1))


class Window(NamedTuple):
    """Where a chat was last cut. The next prompt is cut there too if it can be, so that its cache stays valid."""

    left_out: int = 0  # how many of the oldest turns. Their files may have stayed
    messages: int = 0  # how many the chat had at that time


class Fitted(NamedTuple):
    prompt: list[int]  # empty, or past the limit, if even the last turn does not fit
    window: Window = Window()
    files_left_out: tuple[str, ...] = ()


class _File(NamedTuple):
    at: int  # the index of its message
    name: str
    text: str


class _Turns:
    def __init__(self, messages: list[Message]) -> None:
        self._messages = messages
        self._starts = [at for at, message in enumerate(messages) if message["role"] == "user"] or [0]
        self._systems = [at for at, message in enumerate(messages) if message["role"] == "system"]
        self.last = len(self._starts) - 1
        # For each message with files: the files, and the typed text.
        self._parts: dict[int, tuple[list[_File], str]] = {}
        for turn, at in enumerate(self._starts[:-1], start=1):
            attached, typed = split_message(messages[at])
            files = [_File(at, *attachment) for attachment in attached]
            if len(typed) > _LONG_TEXT:
                files, typed = [*files, _File(at, f"the long text of turn {turn}", typed)], ""
            if files:
                self._parts[at] = files, typed
        self.files = [file for files, _ in self._parts.values() for file in files]  # of all turns but the last

    def since(self, turn: int, kept: Set[_File]) -> list[Message]:
        """The messages from this turn on. Kept files of earlier turns go at the start of the first message."""
        start = self._starts[turn]
        changed = {
            at: compose(*(f.text if f in kept else f"[Left out for lack of space: {f.name}]" for f in files), typed)
            for at, (files, typed) in self._parts.items()
            if at >= start and not all(file in kept for file in files)
        }
        if earlier := [file.text for file in self.files if file.at < start and file in kept]:
            changed[start] = compose(*earlier, changed.get(start) or self._messages[start]["content"])
        before = [at for at in self._systems if at < start] if turn else range(start)
        return [
            self._messages[at] | {"content": changed[at]} if at in changed else self._messages[at]
            for at in (*before, *range(start, len(self._messages)))
        ]

    def files_within(self, most: int, encode: EncodeMessages, count: Callable[[str], int]) -> set[_File]:
        """The files that fit beside the last turn alone. The newest are taken first."""
        kept, free = list[_File](), most - len(encode(self.since(self.last, set())) or range(most))
        for file in reversed(self.files):
            if len(file.text) <= free * MAX_CHARACTERS_PER_TOKEN and (size := count(f"{file.text}\n\n")) <= free:
                kept.append(file)
                free -= size
        # Texts may take a few more tokens together than they do one by one.
        while kept and not 0 < len(encode(self.since(self.last, set(kept)))) <= most:
            kept.pop()
        return set(kept)


def fit(
    messages: list[Message], before: Window, limits: PromptLimits, encode: EncodeMessages, count: Callable[[str], int]
) -> Fitted:
    """A chat that first outgrows its context keeps as many recent turns as fit.

    Each later cut frees half of the space for turns, so that the prompt keeps its start, and its cache, for many turns.
    """
    if 0 < len(whole := encode(messages)) <= limits.turns:
        return Fitted(whole, Window(0, len(messages)))
    left_out = 0 if len(messages) < before.messages else before.left_out
    turns = _Turns(messages)
    files = turns.files_within(limits.files, encode, count) if turns.files else set()
    prompt = cache(lambda turn: encode(turns.since(turn, files)))
    last, turn = turns.last, min(left_out, turns.last)
    if not turn or not 0 < len(prompt(turn)) <= limits.turns:
        goal = min(limits.turns, (limits.turns + len(prompt(last))) // 2) if left_out else limits.turns
        # The search starts at the last turn, so that it tokenizes no more than a few times what fits.
        span = 1
        while span <= last - turn and 0 < len(prompt(last - span)) <= goal:
            span *= 2
        tried = range(max(turn, last - span + 1), last)
        turn = tried.start + bisect_left(tried, True, key=lambda turn: 0 < len(prompt(turn)) <= goal)
    turn = min(turn, last)
    return Fitted(prompt(turn), Window(turn, len(messages)), tuple(f.name for f in turns.files if f not in files))


def _hashed(messages: list[Message]) -> int:
    return hash(tuple(message["content"] for message in messages))


class RecentWindows:
    """The windows of callers that have no `Chat`, and send their whole history each time. It holds no text."""

    def __init__(self) -> None:
        self._windows: deque[tuple[int, Window]] = deque(maxlen=_MAX_REMEMBERED)

    def find(self, messages: list[Message]) -> Window:
        """The window of the latest request whose history this one continues, or else a new one."""
        known = (window for key, window in reversed(self._windows) if key == _hashed(messages[: window.messages]))
        return next(known, Window())

    def add(self, messages: list[Message], window: Window) -> None:
        if window.left_out:
            self._windows.append((_hashed(messages), window))
