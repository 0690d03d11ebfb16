"""How many values are right when the model is shown its schema or its choices, and when it is not."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from bench.common import out_flag, publish
from minicpm_edge import Engine
from minicpm_edge.benchmark.tables import ResultTable

# A field's description, and the values that it is drawn from.
_FIELDS: dict[str, tuple[str, Any]] = {
    "buyer": ("Who placed the order", ["Maria", "Chen", "Omar", "Lucy", "Ivan", "Priya"]),
    "item": ("What was ordered", ["lamps", "chairs", "kettles", "ladders", "blankets"]),
    "qty": ("How many were ordered", range(2, 40)),
    "total": ("The price in dollars", range(100, 900)),
    "src": ("The city that the train leaves from", ["Paris", "Berlin", "Madrid", "Rome"]),
    "dst": ("The city where the train arrives", ["Vienna", "Lisbon", "Prague", "Milan"]),
    "platform": ("The platform number", range(1, 20)),
    "late": ("The delay in minutes", range(20, 90)),
    "name": ("The patient's name", ["Anna", "Tom", "Yusuf", "Grace", "Pedro"]),
    "age": ("The patient's age in years", range(18, 60)),
    "weight": ("The patient's weight in kilograms", range(60, 110)),
    "complaint": ("The patient's symptom", ["headache", "cough", "fever", "rash"]),
}
_TEXTS = (
    "For {total} dollars, {buyer} ordered {qty} {item} from our shop.",
    "The train to {dst} from {src} is {late} minutes late, and will leave from platform {platform}.",
    "Dr. Moss saw {name}, who is {age} years old, weighs {weight} kg and has a {complaint}.",
)
_TOPICS = {
    "sports": ["The striker scored twice in the final.", "She won the marathon by a minute.", "Our team lost 3-0."],
    "food": ["Simmer the onions in butter.", "This bakery has the best bread.", "The soup needs more salt."],
    "weather": ["Heavy rain is expected tonight.", "It will be sunny and warm.", "Snow fell all morning."],
    "money": ["The bank raised its interest rate.", "Shares fell by two percent.", "My rent went up again."],
}
Case = tuple[str, str, dict[str, Any], dict[str, Any]]  # its task, its prompt, its options and the right values


def _cases(records: int) -> Iterator[Case]:
    pick = random.Random(0)
    for text in _TEXTS * (records // len(_TEXTS)):
        right = {name: pick.choice(values) for name, (_, values) in _FIELDS.items() if f"{{{name}}}" in text}
        properties = {
            name: {"type": "integer" if isinstance(value, int) else "string", "description": _FIELDS[name][0]}
            for name, value in right.items()
        }
        schema = {"type": "object", "properties": properties, "required": list(right), "additionalProperties": False}
        said, options = f"{text.format(**right)}\n\nExtract the facts", {"schema": schema}
        yield "a schema", f"{said}.", options, right
        yield "a schema whose fields the prompt names", f"{said}: {', '.join(right)}.", options, right
    for topic, sentences in _TOPICS.items():
        for sentence in sentences:
            yield "choices", f"{sentence}\n\nWhat is the topic?", {"choices": list(_TOPICS)}, {"topic": topic}


@click.command()
@click.option("--model", default="8bit", show_default=True)
@click.option("--records", type=click.IntRange(3), default=60, show_default=True)
@out_flag
def extraction(model: str, records: int, out: Path | None) -> None:
    """Count the right values, with the schema hidden from the model and shown to it."""
    marks: dict[str, dict[bool, list[bool]]] = {}
    with Engine.load(model) as engine:
        for task, prompt, options, right in _cases(records):
            for shown in (False, True):
                reply = engine.generate(prompt, show_schema=shown, temperature=0, max_tokens=96, **options)
                found = (reply.parsed or {}) if "schema" in options else {"topic": reply.text}
                same = [str(found.get(name)).casefold() == str(value).casefold() for name, value in right.items()]
                marks.setdefault(task, {False: [], True: []})[shown] += same
    rows = [
        [task, str(len(both[True])), *(f"{sum(same) / len(same):.0%}" for same in both.values())]
        for task, both in marks.items()
    ]
    publish("extraction", [ResultTable(f"Right values, {model}", ["task", "values", "hidden", "shown"], rows)], out)
