"""The text files of a model folder."""

import json
from pathlib import Path
from typing import Any

from minicpm_edge.errors import ModelError
from minicpm_edge.files.sizes import human_size
from minicpm_edge.files.text import MAX_JSON_BYTES, parse_json, reason_of

FETCH_AGAIN = "Download or convert the model again."


def read_model_text(path: Path) -> str:
    """Programs write these, in the encodings that JSON allows, so there is nothing to guess."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than the limit of {human_size(MAX_JSON_BYTES)}")
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except (OSError, ValueError) as cause:
        raise ModelError(f"Cannot read {path}: {reason_of(cause)}. {FETCH_AGAIN}") from None


def read_model_json(path: Path) -> dict[str, Any]:
    values = parse_json(read_model_text(path), path, FETCH_AGAIN, ModelError)
    if not isinstance(values, dict):
        raise ModelError(f"{path} does not hold a JSON object. {FETCH_AGAIN}")
    return values
