"""Label every row of a CSV, and say how sure the model is: python classify_csv.py TICKETS.csv [MODEL]."""

import csv
import io
import math
import sys
from pathlib import Path

from minicpm_edge import Engine

COLUMNS = ["text", "message"]  # the names that the column may have
LABELS = ["billing", "bug", "praise"]
SYSTEM = {"role": "system", "content": f"Label the customer's message as one of: {', '.join(LABELS)}."}


def read_column(path: Path) -> list[str]:
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        sys.exit(f"{path} is not UTF-8. Save it as CSV UTF-8.")
    for delimiter in ",;\t":
        rows = csv.reader(io.StringIO(content), delimiter=delimiter)
        for header in rows:  # A title may stand above it.
            if places := [at for at, name in enumerate(header) if name.strip().lower() in COLUMNS]:
                return [row[places[0]].strip() for row in rows if row[places[0] :] and row[places[0]].strip()]
    first = content.strip().partition("\n")[0]
    sys.exit(f"{path} has the columns {first!r}, and none is {' or '.join(COLUMNS)}. Add yours to COLUMNS.")


texts = read_column(Path(sys.argv[1]))
with Engine.load(sys.argv[2] if len(sys.argv) > 2 else "8bit") as engine:
    # A stream starts at once, so the rows share the model's passes, and the system prompt is read once.
    streams = [engine.stream([SYSTEM, {"role": "user", "content": text}], choices=LABELS, logprobs=0) for text in texts]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    out = csv.writer(sys.stdout)
    out.writerow(["text", "label", "chance"])
    for text, stream in zip(texts, streams, strict=True):
        reply = stream.wait()
        chance = math.exp(sum(token.logprob for token in (reply.logprobs or [])[:-1]))  # the last one ends the turn
        cell = f"'{text}" if text[0] in "=+-@" else text  # or a spreadsheet would run it as a formula
        out.writerow([cell, reply.text, f"{chance:.2f}"])
