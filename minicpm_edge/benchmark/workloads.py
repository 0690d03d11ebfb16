"""The prompts of a benchmark: ours, a user's file, and filler for long contexts."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from minicpm_edge.prefixes import common_prefix
from minicpm_edge.text.prompt.messages import Message

_EDITED_CODE = """def summarize(orders):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        name = order["customer"]
        totals[name] = totals.get(name, 0) + order["price"] * order["quantity"]
    return sorted(totals.items(), key=lambda item: item[1], reverse=True)"""

_BUILT_IN = (
    (
        "math",
        "A tank holds 240 litres. One pipe fills it at 12 litres a minute while another drains 4 litres a minute. "
        "How long does it take to fill from empty? Show each step.",
    ),
    ("code", "Write a Python function that merges overlapping intervals, with a docstring and two examples."),
    ("chat", "I am moving to a new city next month and know nobody there. How can I make friends?"),
    ("chinese", "请解释为什么一年有四个季节，并举一个生活中的例子。"),
    ("editing", f"Rename the variable totals to revenue, and give the whole function again.\n\n{_EDITED_CODE}"),
    ("math", "Solve 3x + 7 = 5x - 9 for x, then check the answer by substitution. Reason step by step."),
    ("code", "Write a Python class for a stack with push, pop and a method that returns the smallest item."),
    ("chat", "Explain to a curious ten-year-old how a refrigerator keeps food cold."),
    ("chinese", "写一封简短的邮件，告诉同事周五的会议改到下周一上午十点。"),
    (
        "editing",
        "Correct the spelling, and give the whole text again.\n\n"
        "The libary will be closed on Monday becuase the heating is being replaced. "
        "Books that are due on that day can be returned on Tuesday without a fine. "
        "The reading room on the second floor stays closed until the end of the week, "
        "and we apologise for the noise during the work.",
    ),
)
_FOLLOW_UP = "Thank you. Now say that in one sentence."


@dataclass(frozen=True)
class BenchmarkPrompt:
    kind: str
    messages: list[Message]
    later_turns: tuple[str, ...] = ()

    @classmethod
    def of(cls, kind: str, text: str, *later_turns: str) -> "BenchmarkPrompt":
        return cls(kind, [{"role": "user", "content": text}], later_turns)

    @property
    def follow_ups(self) -> tuple[str, ...]:
        return self.later_turns or (_FOLLOW_UP,)


WARM_UP = BenchmarkPrompt.of("chat", "Describe the water cycle in a few sentences.")


def built_in() -> list[BenchmarkPrompt]:
    """Every kind appears once before any appears again, so a short run can take the first few."""
    return [BenchmarkPrompt.of(kind, text) for kind, text in _BUILT_IN]


def filler(sentences: int) -> str:
    """A log whose lines all differ, to make a context long."""
    pick = random.Random(0)
    places = ("harbour", "orchard", "station", "bakery", "workshop", "school", "market", "bridge", "clinic")
    verbs = ("received", "counted", "repaired", "ordered", "returned", "sold", "lost", "painted")
    things = ("crates", "lamps", "ladders", "blankets", "barrels", "chairs", "ropes", "maps", "kettles")
    return " ".join(
        f"On day {day}, the {pick.choice(places)} {pick.choice(verbs)} {pick.randint(2, 99)} {pick.choice(things)}."
        for day in range(1, sentences + 1)
    )


def of_length(tokens: int, question: BenchmarkPrompt, encode: Callable[[BenchmarkPrompt], list[int]]) -> list[int]:
    """Filler and then the question, cut so as to spare the template on both sides."""
    log = filler(tokens // 8 + 8)
    ids = encode(BenchmarkPrompt.of("", f"{log}\n\nSet that log aside. {question.messages[-1]['content']}"))
    end = ids[common_prefix(ids, encode(BenchmarkPrompt.of("", log))) :][-(tokens * 3 // 4) :]
    return ids[: tokens - len(end)] + end
