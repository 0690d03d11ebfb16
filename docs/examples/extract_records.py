"""Turn a folder of notes into typed records, several at once: python extract_records.py FOLDER [MODEL]."""

import asyncio
import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from minicpm_edge import Engine


class Task(BaseModel):
    owner: str = Field(max_length=30, description="The person who must act")
    action: str = Field(max_length=60, description="What they must do, in a few words")
    urgency: Literal["low", "high"]


async def extract(engine: Engine, note: Path) -> str:
    text = note.read_text(encoding="utf-8-sig")
    reply = await engine.agenerate(f"{text}\n\nWhat task does this note give?", schema=Task, max_tokens=200)
    return f"{note.name}: {reply.parsed!r}"  # None if it was cut short


async def main(folder: Path, model: str) -> None:
    with await asyncio.to_thread(Engine.load, model) as engine:
        records = await asyncio.gather(*(extract(engine, note) for note in sorted(folder.glob("*.txt"))))
    print("\n".join(records))


asyncio.run(main(Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else "8bit"))
