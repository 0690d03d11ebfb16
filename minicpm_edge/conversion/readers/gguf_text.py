"""The tokenizer and the template of a GGUF, as the files that a model's folder has."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from minicpm_edge.errors import ModelError

_CONTROL, _USER_DEFINED = 3, 4
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    k: k for k in ("top_p", "top_k", "min_p")
}
_LETTERS_AND_MARKS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A GGUF only names its pre-tokenizer. For each name: the patterns, and whether a word in the vocabulary skips the
# merges.
_SPLITS: dict[str, tuple[list[str | None], bool]] = {
    "minicpm5": ([r"\p{N}{1,3}", _LETTERS_AND_MARKS % r"\p{N}+"], True),
    "llama-bpe": ([_LETTERS_AND_MARKS % r"\p{N}{1,3}"], True),
    "qwen2": ([_LETTERS_AND_MARKS % r"\p{N}"], False),
    "smollm": ([r"\p{N}", None], False),
    "gpt-2": ([None], False),
}
# Ollama's importer writes "default" for a name that it does not know.
_BY_VOCABULARY_SIZE = {130560: "minicpm5", 49152: "smollm"}


def _tokenizer(metadata: dict[str, Any], tokens: list[str], path: Path) -> Tokenizer:
    named = metadata.get("tokenizer.ggml.pre", "default")
    split = _BY_VOCABULARY_SIZE.get(len(tokens), named) if named == "default" else named
    if metadata.get("tokenizer.ggml.model") != "gpt2" or split not in _SPLITS:
        raise ModelError(
            f"{path} has the tokenizer {metadata.get('tokenizer.ggml.model')}, split as {named}, "
            "which cannot be rebuilt. Convert the model's safetensors instead."
        )
    patterns, whole_words = _SPLITS[split]
    merges = [tuple(merge.split(" ")) for merge in metadata.get("tokenizer.ggml.merges") or ()]
    vocabulary = {token: index for index, token in reversed(list(enumerate(tokens)))}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=whole_words))
    stages = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns if pattern]
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=None in patterns)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*stages, bytewise]), decoders.ByteLevel()
    kinds = zip(tokens, metadata.get("tokenizer.ggml.token_type") or (), strict=False)
    tokenizer.add_tokens(
        [AddedToken(t, special=k == _CONTROL, normalized=False) for t, k in kinds if k in (_CONTROL, _USER_DEFINED)]
    )
    return tokenizer


def _sampling(metadata: dict[str, Any], path: Path) -> dict[str, Any]:
    given = {key.rpartition(".")[2]: value for key, value in metadata.items() if key.startswith("general.sampling.")}
    if lacking := next(filter(given.get, ("mirostat", "xtc_probability")), None):
        raise ModelError(f"{path} sets general.sampling.{lacking}, which is not supported. Use a file without it.")
    named = {_SAMPLING[key]: value for key, value in given.items() if key in _SAMPLING}
    return {name: round(value, 6) if isinstance(value, float) else value for name, value in named.items()}


def text_files(metadata: dict[str, Any], path: Path, given: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """The files by name, and the config's ids that end a reply."""
    try:
        tokens = list(metadata["tokenizer.ggml.tokens"])
        tokenizer = _tokenizer(metadata, tokens, path)
        ids = {
            kind: metadata[key]
            for kind in ("bos", "eos", "eot")
            if (key := f"tokenizer.ggml.{kind}_token_id") in metadata
        }
        named = {f"{kind}_token": tokens[token] for kind, token in ids.items() if kind != "eot"}
    except ModelError:
        raise
    except Exception as cause:  # The tokenizers library raises nothing narrower.
        raise ModelError(f"The tokenizer in {path} is missing or damaged ({cause}). Download it again.") from None
    minicpm5 = metadata.get("tokenizer.ggml.pre") == "minicpm5" or _BY_VOCABULARY_SIZE.get(len(tokens)) == "minicpm5"
    if "bos" in ids and metadata.get("tokenizer.ggml.add_bos_token", minicpm5):
        tokenizer.post_processor = processors.TemplateProcessing(
            [named["bos_token"], "$A"], special_tokens=[(named["bos_token"], ids["bos"])]
        )
    # A GGUF holds only one such id, and MiniCPM5 has two.
    by_name = [tokenizer.token_to_id(text) for text in ("<|im_end|>", "</s>")[: 1 + minicpm5]]
    ends = sorted({token for token in (ids.get("eos"), ids.get("eot"), *by_name) if token is not None})
    sampling = {"temperature": 1.0, "top_p": 0.95} if minicpm5 else {}
    sampling |= _sampling(metadata, path) | dict(given)
    files = {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps(named | {"tokenizer_class": "PreTrainedTokenizerFast"}, indent=2),
        "generation_config.json": json.dumps(sampling | {"do_sample": bool(sampling), "eos_token_id": ends}, indent=2),
        "chat_template.jinja": str(metadata.get("tokenizer.chat_template") or ""),
        "additional_chat_templates/tool_use.jinja": str(metadata.get("tokenizer.chat_template.tool_use") or ""),
    }
    return {name: text for name, text in files.items() if text}, {"eos_token_id": ends}
