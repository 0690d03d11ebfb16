"""The model's own chat template, rendered as transformers renders it, in Jinja's sandbox."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from minicpm_edge.errors import Error, InputError, ModelError
from minicpm_edge.text.folder import TextFiles
from minicpm_edge.text.prompt.messages import Message
from minicpm_edge.text.tokenizer import Tokenizer
from minicpm_edge.text.values import map_strings

# transformers' tag that marks a reply for training, and writes nothing itself.
_TRAINING_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
_STAND_IN = "AnEarlierReply"
_EARLIER_TURN = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": _STAND_IN, "reasoning_content": ""},
]


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    # Jinja's own filter escapes HTML and sorts keys.
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"The model's chat template refuses these messages: {reason}")


class Template:
    """Messages to token ids. With no template in the folder, their text is simply continued."""

    def __init__(self, files: TextFiles, tokenizer: Tokenizer) -> None:
        self._folder, self._tokenizer, self._special = files.folder, tokenizer, files.special_tokens()
        sources = files.templates()
        source = sources.get("default", "")
        self.exists, self.can_call_tools = bool(source), "<function name=" in sources.get("tool_use", source)
        ends = [self._special.get("eos_token"), "<|im_end|>" if "<|im_end|>" in source else None]
        self.end_ids = {tokenizer.added[token] for token in ends if token in tokenizer.added}
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _tojson
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            self._templates = {
                name: environment.from_string(_TRAINING_TAG.sub(r"\1with\2", sources.get(name, source)))
                for name in {"default", "tool_use"} & {"default", *sources}
            }
        except (jinja2.TemplateError, RecursionError) as cause:
            raise ModelError(f"The chat template in {self._folder} is not valid ({cause}). Replace it.") from None
        self.can_think = self._render(_EARLIER_TURN[:1], None, think=True).rstrip().endswith("<think>")

    def _render(self, messages: Sequence[Message], tools: Any, think: bool) -> str:
        template = self._templates.get("tool_use" if tools else "default", self._templates["default"])
        try:
            return template.render(
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=True,
                enable_thinking=think,
                **self._special,
            )
        except InputError:
            raise
        except Exception as cause:  # A template can raise whatever its expressions do.
            raise ModelError(f"The chat template in {self._folder} failed ({cause}). Replace it.") from None

    def encode(self, messages: Sequence[Message], tools: Sequence[Any] = (), think: bool = False) -> list[int]:
        if not self.exists:
            text = "\n\n".join(message["content"] for message in messages)
            return self._tokenizer.opening() + self._tokenizer.encode(text)
        messages, tools = map_strings([messages, tools], self._tokenizer.shield)
        return self._tokenizer.encode_rendered(self._render(messages, tools or None, think))

    @cached_property
    def reply_openings(self) -> list[list[int]]:
        """The tokens between the end of a message and the start of a reply: without thinking, and then with it."""
        prompts = [self.encode(_EARLIER_TURN[:1], think=think) for think in (False, True)]
        ends = [[at for at, token in enumerate(ids, start=1) if token in self.end_ids] for ids in prompts]
        return [ids[own[-1] :] for ids, own in zip(prompts, ends, strict=True) if own]

    def _after_reply(self, messages: Sequence[Message], think: bool) -> str:
        return self._render([*_EARLIER_TURN, *messages], None, think).partition(_STAND_IN)[2]

    def encode_after_reply(self, messages: Sequence[Message], think: bool) -> list[int]:
        """The tokens from the end of a reply's text to the end of the prompt.

        It is valid only if `turns_are_independent`.
        """
        return self._tokenizer.encode_rendered(self._after_reply(map_strings(messages, self._tokenizer.shield), think))

    @cached_property
    def turns_are_independent(self) -> bool:
        """Whether each prompt is just the previous prompt, its reply, and then the new messages, which start with a
        control token.
        """
        question, result = {"role": "user", "content": "Why?"}, {"role": "tool", "content": "1"}
        tools = [{"type": "function", "function": {"name": "f"}}] if self.can_call_tools else None
        messages = [{"role": "system", "content": "Be brief."}, question]
        try:
            for think, new in [(False, question), (self.can_think, result if tools else question), (False, question)]:
                reply = {"role": "assistant", "content": "So.", "reasoning_content": ("Hm." if think else "")}
                written = "Hm.\n</think>\n\nSo." if think else "So."
                pieced = self._render(messages, tools, think) + written + self._after_reply([new], False)
                messages += [reply, new]
                if pieced != self._render(messages, tools, False):
                    return False
        except Error:
            return False
        return self.exists and self._tokenizer.control_ids.issuperset(
            self.encode_after_reply([question], False)[:1] or [-1]
        )
