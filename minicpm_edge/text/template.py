"""The model's own chat template, rendered as transformers renders it, in Jinja's sandbox."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from minicpm_edge.errors import InputError, ModelError
from minicpm_edge.files import read_json, read_text
from minicpm_edge.text.messages import Message
from minicpm_edge.text.tokenizer import Tokenizer

_PRIVATE_USE = range(0xF0000, 0xFFFFE)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"The model's chat template refuses these messages: {reason}")


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    return [_map_strings(item, change) for item in value] if isinstance(value, list | tuple) else value


def _source(folder: Path, config: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja", error=ModelError)
    source = config.get("chat_template")
    if isinstance(source, list):
        named = (item for item in source if isinstance(item, dict) and item.get("name") == "default")
        source = next(named, {}).get("template")
    return source if isinstance(source, str) and source else None


class Template:
    """Messages to token ids. With no template in the folder, their text is simply continued."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._folder, self._tokenizer = folder, tokenizer
        path = folder / "tokenizer_config.json"
        config = read_json(path, "Download the model again.", ModelError) if path.exists() else {}
        if not isinstance(config, dict):
            raise ModelError(f"{path} does not hold a JSON object. Download the model again.")
        named = {key: value for key, value in config.items() if key.endswith("_token")}
        spelled = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
        self._special = {key: value for key, value in spelled.items() if isinstance(value, str)}
        source = _source(folder, config) or ""
        self.exists, self.can_call_tools, self.can_think = bool(source), "<function name=" in source, False
        ends = [self._special.get("eos_token"), "<|im_end|>" if "<|im_end|>" in source else None]
        self.end_ids = {tokenizer.added[token] for token in ends if token in tokenizer.added}
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _tojson
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as cause:
            raise ModelError(f"The chat template in {folder} is not valid ({cause}). Replace it.") from None
        opened = self._render([{"role": "user", "content": "Hello"}], None, think=True)
        self.can_think = opened.rstrip().endswith("<think>")

    def _render(self, messages: Sequence[Message], tools: Any, think: bool) -> str:
        try:
            return self._template.render(
                messages=messages, tools=tools, add_generation_prompt=True, enable_thinking=think, **self._special
            )
        except InputError:
            raise
        except Exception as cause:  # A template can raise whatever its expressions do.
            raise ModelError(f"The chat template in {self._folder} failed ({cause}). Replace it.") from None

    def encode(self, messages: Sequence[Message], tools: Sequence[Any] = (), think: bool = False) -> list[int]:
        everything = json.dumps([messages, tools], ensure_ascii=False)
        try:
            everything.encode()
        except UnicodeEncodeError:
            raise InputError("The prompt holds bytes that are not valid text. Pass it as UTF-8.") from None
        if not self.exists:
            text = "\n\n".join(message["content"] for message in messages)
            return self._tokenizer.opening() + self._tokenizer.encode(text)
        used = set(everything)
        mark = next((chr(code) for code in _PRIVATE_USE if chr(code) not in used), None)
        if mark is None:
            raise InputError("The prompt uses every private-use character of Unicode's plane 15. Remove one.")
        messages, tools = _map_strings([messages, tools], lambda text: self._tokenizer.shield(text, mark))
        return self._tokenizer.encode_rendered(self._render(messages, tools or None, think), mark)
