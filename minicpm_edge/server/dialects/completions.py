"""OpenAI's plain completions: raw text or token ids, with no template."""

from collections.abc import Iterator
from itertools import accumulate

from minicpm_edge import Done, Event, Reply, Text
from minicpm_edge.server.dialects.base import (
    Ask,
    Body,
    answer_logprobs,
    common_options,
    field,
    refuse_fields,
    schema_of,
    several,
)
from minicpm_edge.server.dialects.chat import Choices
from minicpm_edge.server.refusal import RefusalError

_OPENAIS_DEFAULT_TOKENS = 16


def _logprobs(reply: Reply) -> Body | None:
    if reply.logprobs is None:
        return None
    entries = answer_logprobs(reply)
    return {
        "tokens": [entry.text for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "top_logprobs": [
            {other.text: max(other.logprob, -9999.0) for other in reversed(entry.top)} for entry in entries
        ],
        "text_offset": list(accumulate((len(entry.text) for entry in entries), initial=0))[:-1],
    }


class Completions(Choices):
    path = "/v1/completions"
    id_prefix, kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def translate(self) -> list[Ask]:
        body, given = self.body, self.body.get("prompt")
        self.begin()
        refuse_fields(body, "suffix")
        self._echo = field(body, "echo", bool, False)
        if (self._echo and body.get("logprobs") is not None) or field(body, "best_of", int, 1) > field(
            body, "n", int, 1
        ):
            raise RefusalError("best_of, and echo with logprobs, cannot be honoured by this server. Leave them out.")
        prompts = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
        if not all(isinstance(p, str) or (isinstance(p, list) and all(type(t) is int for t in p)) for p in prompts):
            raise RefusalError("prompt must be a string, token ids, or a list of either.", param="prompt")
        asked = {
            "max_tokens": body.get("max_tokens"),
            "logprobs": body.get("logprobs"),
            "schema": schema_of(field(body, "response_format", dict, Body()), "response_format"),
        }
        options = {"max_tokens": _OPENAIS_DEFAULT_TOKENS} | self.service.options(common_options(body) | asked)
        return several(body, prompts, options | {"raw": True, "think": False})

    def _echoed(self, index: int) -> str:
        prompt = self.asks[index].prompt
        return "" if not self._echo else prompt if isinstance(prompt, str) else self.service.engine.detokenize(prompt)

    def opening(self) -> Iterator[str]:
        return (self.chunk(index, text=self._echoed(index)) for index in range(len(self.asks)) if self._echo)

    def keep_alive(self) -> Iterator[str]:
        yield self.chunk(0, text="")

    def event(self, index: int, event: Event) -> Iterator[str]:
        if isinstance(event, Text):
            yield self.chunk(index, text=event.text)
        elif isinstance(event, Done):
            yield self.chunk(index, text="", finish_reason=event.reply.finish_reason, logprobs=_logprobs(event.reply))

    def whole(self, replies: list[Reply]) -> Body:
        choices = [
            {
                "index": i,
                "text": self._echoed(i) + reply.text,
                "logprobs": _logprobs(reply),
                "finish_reason": reply.finish_reason,
            }
            for i, reply in enumerate(replies)
        ]
        return self.envelope(self.kind, choices) | {"usage": self.usage(replies)}
