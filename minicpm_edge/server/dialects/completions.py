"""OpenAI's plain completions: raw text or token ids, with no template."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from minicpm_edge import Done, Event, Reply, Text, TokenLogprob
from minicpm_edge.server.dialects.base import (
    EngineRequest,
    answer_logprobs,
)
from minicpm_edge.server.dialects.chat import Choices
from minicpm_edge.server.fields import Body
from minicpm_edge.server.refusal import RefusalError

_OPENAIS_DEFAULT_TOKENS = 16


def _logprobs(entries: list[TokenLogprob], offset: int = 0) -> Body:
    return {
        "tokens": [entry.text for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "top_logprobs": [
            {other.text: max(other.logprob, -9999.0) for other in reversed(entry.top)} for entry in entries
        ],
        "text_offset": list(accumulate((len(entry.text) for entry in entries), initial=offset))[:-1],
    }


class Completions(Choices):
    path, lacking = "/v1/completions", frozenset({"system", "continues", "tools", "think", "truncate"})
    id_prefix, kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def translate(self) -> list[EngineRequest]:
        given = self.required("prompt")
        self.begin()
        self._echo, self._offsets = "echo" in self.asked, Counter[int]()
        if self._echo and "logprobs" in self.asked:
            raise RefusalError("echo with logprobs cannot be honoured by this server. Leave one out.", param="echo")
        prompts = given if isinstance(given, list) and not isinstance(given[0], int) else [given]
        options = {"max_tokens": _OPENAIS_DEFAULT_TOKENS} | self.options(raw=True, think=False, tool_choice=None)
        return self.several(prompts, options)

    def _echoed(self, index: int) -> str:
        prompt = self.asks[index].prompt
        return "" if not self._echo else prompt if isinstance(prompt, str) else self.state.engine.detokenize(prompt)

    def opening(self) -> Iterator[str]:
        return (self.chunk(index, text=self._echoed(index)) for index in range(len(self.asks)) if self._echo)

    def keep_alive(self) -> Iterator[str]:
        yield self.chunk(0, text="")

    def event(self, index: int, event: Event) -> Iterator[str]:
        if isinstance(event, Text):
            yield self.chunk(index, text=event.text)
        elif isinstance(event, TokenLogprob):
            yield self.chunk(index, text="", logprobs=_logprobs([event], self._offsets[index]))
            self._offsets[index] += len(event.text)
        elif isinstance(event, Done):
            yield self.last_chunk(index, event.reply, text="")

    def whole(self, replies: list[Reply]) -> Body:
        choices = [
            {
                "index": i,
                "text": self._echoed(i) + reply.text,
                "logprobs": None if reply.logprobs is None else _logprobs(answer_logprobs(reply)),
                "finish_reason": reply.finish_reason,
            }
            for i, reply in enumerate(replies)
        ]
        return self.envelope(self.kind, choices) | self.usage(replies)
