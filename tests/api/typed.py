"""What a type checker must make of the API. `make lint` runs mypy on it."""

from typing import Any, assert_type

from pydantic import BaseModel

from minicpm_edge import Engine
from minicpm_edge.testing import ScriptedEngine, call


class Task(BaseModel):
    owner: str


async def check(engine: Engine) -> None:
    chat = ScriptedEngine("Hi", [call("f", a=1), "text"]).chat(tools=[print], approve=lambda call: True, seed=1)
    assert_type(engine.generate("", schema=Task).parsed, Task | None)
    assert_type((await engine.agenerate("", schema=list[Task])).parsed, list[Task] | None)
    assert_type(engine.stream("", schema=Task).wait().parsed, Task | None)
    assert_type((await chat.stream("", schema=Task)).parsed, Task | None)
    assert_type(chat.send("", schema=Task, tool_steps=1).parsed, Task | None)
    assert_type((await chat.asend("", schema=Task)).parsed, Task | None)
    assert_type(chat.retry(schema=Task).parsed, Task | None)
    assert_type(engine.generate("", schema={"type": "string"}).parsed, Any | None)
