"""Where a GGUF is: a file, one of a folder's or a repo's, or Ollama's blob. Nothing here opens it as a model."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from minicpm_edge.errors import ModelError
from minicpm_edge.files import read_model_json

OLLAMA = "ollama:"
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$", re.IGNORECASE)
_MANIFESTS = ("manifests-v2/ollama.com", "manifests/registry.ollama.ai", "manifests-v2", "manifests")


def is_gguf(path: Path) -> bool:
    """By its first bytes too, since Ollama's blobs have no extension."""
    if not os.path.isfile(path):
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def parts_of(name: str) -> list[str]:
    """The names of all the parts of a model, given any one."""
    if not (part := _PART.search(name)):
        return [name]
    return [f"{name[: part.start()]}-{number:05}-of-{part[1]}.gguf" for number in range(1, int(part[1]) + 1)]


def quantizations(listing: Iterable[str]) -> dict[str, str]:
    """Each model's first file, and the word in its name that tells it from the others."""
    firsts = sorted({parts_of(name)[0] for name in listing if name.lower().endswith(".gguf") and "mmproj" not in name})
    return {name: re.split(r"[-./]", _PART.sub(".gguf", name)[:-5])[-1] for name in firsts}


def pick(wanted: str | None, listing: Iterable[str], where: str) -> list[str]:
    found = quantizations(listing)
    names = [name for name, kind in found.items() if not wanted or wanted.lower() in (kind.lower(), name.lower())]
    if len(names) == 1:
        return parts_of(names[0])
    if not found:
        raise ModelError(f"{where} holds no GGUF file. Leave out the quantization.")
    choices = list(found.values()) if len(set(found.values())) == len(found) else list(found)
    raise ModelError(f"{where} holds the GGUFs {', '.join(choices)}. Name one of them, as in {where}:{choices[0]}.")


def ollama_blob(name: str) -> Path:
    home = Path(os.environ.get("OLLAMA_MODELS") or "~/.ollama/models").expanduser()
    model, _, tag = name.removeprefix(OLLAMA).partition(":")
    place = f"{model if '/' in model else f'library/{model}'}/{tag or 'latest'}"
    for root in _MANIFESTS if ".." not in place else ():
        if os.path.isfile(manifest := home / root / place):
            layers = read_model_json(manifest).get("layers")
            for layer in layers if isinstance(layers, list) else ():
                if isinstance(layer, dict) and layer.get("mediaType") == "application/vnd.ollama.image.model":
                    blob = home / "blobs" / re.sub(r"\W", "-", str(layer.get("digest")))
                    if blob.is_file():
                        return blob
            raise ModelError(f"Ollama's {model} has no GGUF in {home}. Run `ollama pull` for it again.")
    raise ModelError(
        f"Ollama has no model {name.removeprefix(OLLAMA)} in {home}. See `ollama list`, or set OLLAMA_MODELS."
    )
