"""Ask many questions of one document, which is read once: python ask_document.py FILE [MODEL] < QUESTIONS."""

import sys

from minicpm_edge import Engine, read_documents

document = read_documents(sys.argv[1])

# With prompt_cache, the next run of this script does not read it again either.
with Engine.load(sys.argv[2] if len(sys.argv) > 2 else "8bit", prompt_cache=True) as engine:
    for question in filter(None, map(str.strip, sys.stdin)):
        # Only a common start can be reused, so the document comes first.
        reply = engine.generate(f"{document}\n\n{question}", max_tokens=200)
        print(f"{question} {reply.text} ({reply.stats.cached_tokens} of {reply.stats.prompt_tokens} tokens reused)")
