"""Label every row of a CSV, and say how sure the model is: python classify_csv.py TICKETS.csv [MODEL]."""

import csv
import math
import sys

from minicpm_edge import Engine

LABELS = ["billing", "bug", "praise"]
SYSTEM = {"role": "system", "content": f"Label the customer's message as one of: {', '.join(LABELS)}."}

with open(sys.argv[1], newline="", encoding="utf-8-sig") as file:
    rows = list(csv.DictReader(file))

with Engine.load(sys.argv[2] if len(sys.argv) > 2 else "4bit") as engine:
    # A stream starts at once, so the rows share the model's passes, and the system prompt is read once.
    streams = [
        engine.stream([SYSTEM, {"role": "user", "content": row["text"]}], choices=LABELS, temperature=0, logprobs=0)
        for row in rows
    ]
    out = csv.writer(sys.stdout)
    out.writerow(["text", "label", "chance"])
    for row, stream in zip(rows, streams, strict=True):
        *_, done = stream
        chance = math.exp(sum(token.logprob for token in done.reply.logprobs[:-1]))  # the last one ends the turn
        out.writerow([row["text"], done.reply.text, f"{chance:.2f}"])
