"""Which turns of a long chat go into the prompt."""

from collections.abc import Callable
from itertools import pairwise

from minicpm_edge.text.messages import Message


def leave_out_old_turns(
    messages: list[Message], room: int, encode: Callable[[list[Message]], list[int]], size: Callable[[Message], int]
) -> tuple[list[int], int]:
    """The prompt that keeps the most within `room`, or else the last turn alone; and the turns left out.

    A chat may be cut only where its running size passes a multiple of half the room. Those places do not move
    as it grows, so the prompt keeps its start, and its cache, for many turns; and they need no memory.
    """
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"] or [0]
    step, running, cuts = max(room // 2, 1), 0, [0]
    for turn, (start, end) in enumerate(pairwise(starts), start=1):
        before, running = running, running + sum(map(size, messages[start:end]))
        if running // step > before // step or turn == len(starts) - 1:
            cuts.append(turn)

    def prompt(turn: int) -> list[int]:
        system = [message for message in messages[: starts[turn]] if message["role"] == "system"]
        return encode(system + messages[starts[turn] :] if turn else messages)

    best = prompt(cuts[-1]), cuts[-1]
    for turn in reversed(cuts[:-1]):
        ids = prompt(turn)
        if len(ids) > room:
            break
        best = ids, turn
    return best
