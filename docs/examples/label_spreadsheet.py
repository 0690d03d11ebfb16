"""Add labels to a CSV or XLSX, as new columns: python label_spreadsheet.py FILE COLUMN [MODEL] > OUT.csv."""

import sys
from typing import Literal

from pydantic import BaseModel, Field

from minicpm_edge import Engine, InputError, read_table


class Labels(BaseModel):
    topic: Literal["billing", "bug", "praise", "other"]
    urgent: bool = Field(description="Whether the customer cannot go on without help")


try:
    table = read_table(sys.argv[1], column=sys.argv[2])
except InputError as error:
    sys.exit(str(error))

with (
    Engine.load(sys.argv[3] if len(sys.argv) > 3 else "8bit") as engine,
    open(sys.stdout.fileno(), "w", encoding="utf-8-sig", newline="", closefd=False) as out,  # as Excel needs it
):
    streams = [
        engine.stream(f"Label this message.\n\n{row.text}", schema=Labels) if row.text else None for row in table.rows
    ]
    write = table.writer(out, "topic", "urgent")
    for row, stream in zip(table.rows, streams, strict=True):
        if stream and (labels := stream.wait().parsed):
            write(row, labels.topic, labels.urgent)
        else:
            write(row)
