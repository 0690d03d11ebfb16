"""Puts a history into the order that a template needs. A template matches results to calls only by their order."""

from collections.abc import Sequence
from typing import Any

from minicpm_edge.prefixes import common_prefix
from minicpm_edge.text.prompt.messages import HistoryEntry, Message, Piece, entries_of
from minicpm_edge.text.values import exactly

NOT_RUN = "The call was not run."


def _joined(first: Piece, second: Piece) -> Piece:
    message = dict(first.message)
    for key in ("content", "reasoning_content"):
        message[key] = "\n".join(filter(None, (message[key], second.message[key])))
    if calls := message.get("tool_calls", []) + second.message.get("tool_calls", []):
        message["tool_calls"] = calls
    return Piece(message, first.call_ids + second.call_ids, fragment=second.fragment)


def _in_call_order(reply: Piece, results: list[Piece]) -> list[Message]:
    """Matches results to calls by id, then by the tool's name, and then in the order that they came."""
    names = [call["function"]["name"] for call in reply.message["tool_calls"]]
    placed: dict[int, Message] = {}
    for side, keys in enumerate((reply.call_ids, names)):
        free: dict[str, list[int]] = {}
        for place in reversed(range(len(keys))):
            if keys[place] and place not in placed:
                free.setdefault(str(keys[place]), []).append(place)
        left = []
        for result in results:
            if places := free.get(str(result.answers[side])):
                placed[places.pop()] = result.message
            else:
                left.append(result)
        results = left
    rest = (result.message for result in results)
    missing = {"role": "tool", "content": NOT_RUN}
    return [placed.get(place) or next(rest, missing) for place in range(max(placed, default=-1) + 1)] + list(rest)


def arrange(entries: Sequence[HistoryEntry]) -> list[Message]:
    messages: list[Message] = []
    reply: Piece | None = None  # the last message, or the last before `results`
    results: list[Piece] = []
    for entry in entries:
        for piece in entry.pieces:
            role = piece.message["role"]
            if role == "tool" and reply and reply.call_ids:
                results.append(piece)
                continue
            if reply and results:
                messages += _in_call_order(reply, results)
                reply, results = None, []
            if role == "assistant" and reply and (reply.fragment or (piece.fragment and piece.call_ids)):
                piece = _joined(reply, piece)
                messages.pop()
            reply = piece if role == "assistant" else None
            messages.append(piece.message)
    return messages + (_in_call_order(reply, results) if reply and results else [])


def for_template(messages: Sequence[Any]) -> list[Message]:
    """A checked copy of the messages, in the one form in which MiniCPM5's template neither drops a part nor fails."""
    return arrange(entries_of(messages))


def unanswered(entries: Sequence[HistoryEntry]) -> list[Any]:
    """The ids of the last reply's calls that have no result yet."""
    results: list[Piece] = []
    for entry in reversed(entries):
        for piece in reversed(entry.pieces):
            if piece.message["role"] != "tool":
                answered = [result.answers[0] for result in results]
                return [call for call in piece.call_ids if call not in answered][answered.count(None) :]
            results.append(piece)
    return []


class CheckedHistory:
    """The entries of a list that its owner may edit. Only what has changed is read again."""

    def __init__(self) -> None:
        self._given: list[Any] = []
        self._entries: list[HistoryEntry] = []

    def entries(self, messages: list[Any]) -> list[HistoryEntry]:
        same = common_prefix(self._given, given := list(map(exactly, messages)))
        entries = self._entries[:same] + entries_of(messages[same:], same + 1)
        # A plain message is compared by its copy, since its owner may edit it in place.
        self._given[same:] = [new if isinstance(new, str) else dict(new) for new in given[same:]]
        self._entries = entries
        return entries
