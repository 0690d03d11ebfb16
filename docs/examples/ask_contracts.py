"""Ask one question of each document in a folder: python ask_contracts.py FOLDER QUESTION [MODEL]."""

import sys

from pydantic import BaseModel, Field

from minicpm_edge import ContextError, Engine, read_documents


class Finding(BaseModel):
    quote: str = Field(description="The sentence that answers the question, word for word; empty if there is none")
    answer: str = Field(description="The answer, in a few words")


contracts = read_documents(sys.argv[1])
for notice in contracts.notices:
    print(notice, file=sys.stderr)

with Engine.load(sys.argv[3] if len(sys.argv) > 3 else "8bit") as engine:
    # One request for each, so that the folder may be larger than the context.
    streams = [engine.stream(f"{each}\n\n{sys.argv[2]}", schema=Finding, max_tokens=400) for each in contracts]
    for contract, stream in zip(contracts, streams, strict=True):
        try:
            finding = stream.wait().parsed
        except ContextError as error:
            print(f"{contract.name}: {error}")
            continue
        if finding is None:
            print(f"{contract.name}: the answer was cut short")
        else:
            is_quoted = finding.quote.strip() and " ".join(finding.quote.split()) in " ".join(contract.text.split())
            print(f"{contract.name}: {finding.answer!r}, from {finding.quote if is_quoted else 'no sentence in it'!r}")
