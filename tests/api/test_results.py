"""What a function returns reaches the model whole, or as an error."""

import collections
import dataclasses
import datetime
import decimal
import itertools
import json
import pathlib
import sqlite3

import numpy as np
import pytest

from minicpm_edge import ToolResult
from minicpm_edge.testing import ScriptedEngine, call


def result_of(function):
    function.__name__ = "f"
    stream = ScriptedEngine(call("f"), "Done.").chat(tools=[function], tool_steps=1).stream("Go")
    return next((event.status, event.text) for event in stream if isinstance(event, ToolResult))


def rows(query):
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    return database.execute(query)


async def counting():
    for number in range(3):
        yield number


def failing():
    yield 1
    raise KeyError("gone")


@dataclasses.dataclass
class Sale:
    day: datetime.date
    total: decimal.Decimal


class Opaque:
    def __repr__(self):
        return "<Opaque with 3 of its 90 items>"


Pair = collections.namedtuple("Pair", "city count")


@pytest.mark.parametrize(
    ("function", "value"),
    [
        (lambda: rows("select 1 as id, 'a' as name").fetchall(), [{"id": 1, "name": "a"}]),
        (lambda: rows("select 1 as id, 2 as id"), [[["id", 1], ["id", 2]]]),
        (lambda: [Pair("Oslo", np.int64(7))], [{"city": "Oslo", "count": 7}]),
        (lambda: {1: "a", "1": "b"}, [[1, "a"], ["1", "b"]]),
        (lambda: np.array([("a", 1)], [("name", "U1"), ("n", int)]), [{"name": "a", "n": 1}]),
        (lambda: np.array(["2024-03-05"], "datetime64[ns]"), ["2024-03-05T00:00:00.000000000"]),
        (lambda: np.arange(2000), list(range(2000))),
        (lambda: Sale(datetime.date(2024, 3, 5), decimal.Decimal("1.10")), {"day": "2024-03-05", "total": "1.10"}),
        (lambda: {"at": pathlib.Path("/a"), "keys": {"k": 1}.keys()}, {"at": "/a", "keys": ["k"]}),
        (counting, [0, 1, 2]),
    ],
)
def test_labels_and_values_all_arrive(function, value):
    status, text = result_of(function)
    assert (status, json.loads(text)) == ("ok", value)


def test_pandas():
    import pandas as pd

    frame = pd.DataFrame({"city": ["Oslo", "Rome"] * 35, "n": range(70)})
    assert result_of(lambda: frame.groupby("city")["n"].sum()) == ("ok", "city,n\nOslo,1190\nRome,1225\n")
    assert result_of(lambda: frame)[1].splitlines()[::70] == ["city,n", "Rome,69"]
    assert result_of(lambda: frame.iloc[1])[1].splitlines()[1:] == ["city,Rome", "n,1"]


def circle():
    (inner := []).append(inner)
    return inner


@pytest.mark.parametrize(
    ("function", "told"),
    [
        (lambda: [Opaque()], "the type Opaque"),
        (lambda: {"f": print}, "the type builtin_function"),
        (lambda: itertools.count(), "more than 1,000,000 values"),
        (failing, "KeyError"),
        (circle, "holds itself"),
    ],
)
def test_what_cannot_arrive_whole_is_an_error_that_names_it(function, told):
    status, text = result_of(function)
    assert status == "error"
    assert told in text
