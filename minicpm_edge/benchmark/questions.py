"""Questions with known answers, and whether a reply gives the answer."""

import re
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from minicpm_edge.benchmark.prompt_files import QUESTIONS, fields_of, prompt_of
from minicpm_edge.benchmark.workloads import BenchmarkPrompt
from minicpm_edge.errors import InputError
from minicpm_edge.files.records import each_read, read_records
from minicpm_edge.text.values import valid_text

_ANSWERS = ("answer", "answers", "expected", "target", "solution")
_NUMBER = re.compile(
    r"(?<![\d.])(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3}){1,9}|\d{1,30})(?:\.\d{1,30}|/[1-9]\d{0,9})?(?!\d)", re.ASCII
)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_STATED = re.compile(r"(?:####|answer\W{0,3}(?:is|:)|答案\W{0,3}[是为：:])[\s:：*]*(.+)", re.IGNORECASE)


def _stated(text: str) -> str | None:
    """The last thing that is boxed, or else that is called the answer."""
    return next((found[-1] for pattern in (_BOXED, _STATED) if (found := pattern.findall(text))), None)


def _plain(text: str) -> str:
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
    return " ".join(re.sub(r"[*$`]", "", text).replace("\u2212", "-").split())


def _gives(reply: str, answer: str) -> bool:
    stated = _stated(reply)
    said, answer = _plain(stated or reply), _plain(answer).rstrip(".。")
    # A stated answer comes first in its sentence. Otherwise the conclusion comes after the working.
    conclusion = slice(1) if stated else slice(-1, None)
    if _NUMBER.fullmatch(answer):
        numbers = [Fraction(number.replace(",", "")) for number in (answer, *_NUMBER.findall(said)[conclusion])]
        return numbers[:1] == numbers[1:]
    if re.fullmatch("[A-H]", answer):
        opening = re.findall(r"^\(?([A-H])[.):]", said)
        return (opening or re.findall(r"\b[A-H]\b", said, re.ASCII)[conclusion]) == [answer]
    if answer.lower() in ("yes", "no", "true", "false"):
        first = re.findall(r"\b(?:yes|no|true|false)\b", said.lower())[:1]
        return [word in ("yes", "true") for word in first] == [answer.lower() in ("yes", "true")]
    return bool(re.search(rf"(?<!\w){re.escape(answer.casefold())}(?!\w)", said.casefold(), re.ASCII))


@dataclass(frozen=True)
class Question:
    prompt: BenchmarkPrompt
    answers: tuple[str, ...]  # any of which is right

    def is_answered_by(self, reply: str) -> bool:
        return any(_gives(reply, answer) for answer in self.answers)


def _multiple_choice(prompt: BenchmarkPrompt, choices: list[Any], answer: Any) -> Question:
    """The answer is a choice's index, as in MMLU, or its letter, or the choice itself."""
    lettered = dict(zip(ascii_uppercase[:8], map(str, choices), strict=False))
    named = {text: letter for letter, text in lettered.items()} | {letter: letter for letter in lettered}
    letter = dict(enumerate(lettered)).get(answer) if isinstance(answer, int) else named.get(str(answer))
    if not letter or len(choices) > len(lettered):
        raise InputError("Give up to 8 choices, and as the answer one of them, its letter, or its index from 0.")
    *before, last = prompt.messages
    listed = valid_text("\n".join(f"{letter}. {text}" for letter, text in lettered.items()))
    asked = last | {"content": f"{last['content']}\n\n{listed}\n\nEnd with: Answer: <letter>"}
    return Question(replace(prompt, messages=[*before, asked]), (letter,))


def _question(record: Any) -> Question:
    fields, prompt = fields_of(record), prompt_of(record)
    answer = next((fields[key] for key in _ANSWERS if fields.get(key) not in (None, "", [])), None)
    if answer is not None and isinstance(choices := fields.get("choices") or fields.get("options"), list):
        return _multiple_choice(prompt, choices, answer)
    given = answer if isinstance(answer, list) else [answer]
    if not all(isinstance(item, str | int | float) and _plain(str(item)).rstrip(".。") for item in given):
        raise InputError(f"Give it text or a number under one of {', '.join(_ANSWERS)}.")
    return Question(prompt, tuple(_stated(str(item)) or str(item) for item in given))


def read_questions(path: Path) -> list[Question]:
    questions = each_read(path, read_records(path, QUESTIONS), _question, "a question with an answer")
    if not questions:
        raise InputError(f"{path} has no questions. Give CSV or JSON Lines, with a question and an answer in each row.")
    return questions
