"""How far two sequences agree."""

from bisect import bisect_left
from typing import Any


def common_prefix(first: list[Any], second: list[Any]) -> int:
    """It compares slices, which runs in C. The slices grow, because most pairs differ early."""
    most, start, step = min(len(first), len(second)), 0, 16
    while start < most:
        end = min(start + step, most)
        if first[start:end] != second[start:end]:
            return start + bisect_left(range(start + 1, end), True, key=lambda at: first[start:at] != second[start:at])
        start, step = end, 2 * step
    return most
