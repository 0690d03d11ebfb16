"""What a model's folder says about its text, in the several places where transformers has kept it."""

from pathlib import Path
from typing import Any

from minicpm_edge.errors import ModelError
from minicpm_edge.files.model_files import read_model_json, read_model_text
from minicpm_edge.text.tokenizer import Tokenizer


class TextFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._config = self._object("tokenizer_config.json")

    def _object(self, name: str) -> dict[str, Any]:
        return read_model_json(self.folder / name) if (self.folder / name).exists() else {}

    def special_tokens(self) -> dict[str, str]:
        """The older special_tokens_map.json is used if the config has no table of added tokens, or lacks one of the
        names.
        """
        older = self._object("special_tokens_map.json")
        named = older | self._config if "added_tokens_decoder" in self._config else self._config | older
        literal = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
        return {key: value for key, value in literal.items() if key.endswith("_token") and isinstance(value, str)}

    def tokenizer(self, vocab_size: int | None = None) -> Tokenizer:
        older = {token_id: {"content": text} for text, token_id in self._object("added_tokens.json").items()}
        try:
            table = self._config.get("added_tokens_decoder") or older
            declared = {int(token_id): token | {"content": str(token["content"])} for token_id, token in table.items()}
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ModelError(
                f"The table of added tokens in {self.folder} is damaged. Download the model again."
            ) from None
        tokenizer = Tokenizer(self.folder / "tokenizer.json", declared)
        if vocab_size and tokenizer.size > vocab_size:
            raise ModelError(
                f"The tokenizer in {self.folder} has {tokenizer.size:,} tokens, but the model has {vocab_size:,}. "
                "Use the tokenizer that came with the model."
            )
        return tokenizer

    def templates(self) -> dict[str, str]:
        """By name: `default`, and perhaps `tool_use`."""
        paths = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
        if found := {
            name: read_model_text(self.folder / path) for name, path in paths.items() if (self.folder / path).exists()
        }:
            return found
        inline = self._config.get("chat_template") or self._object("chat_template.json").get("chat_template")
        if isinstance(inline, list):
            inline = {item.get("name"): item.get("template") for item in inline if isinstance(item, dict)}
        named = inline if isinstance(inline, dict) else {"default": inline}
        found = {name: source for name, source in named.items() if isinstance(source, str) and source}
        if found and "default" not in found:
            raise ModelError(
                f"None of the chat templates in {self.folder} is named default. Save one as chat_template.jinja."
            )
        return found
