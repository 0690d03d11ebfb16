"""Where a GGUF is: a file, one of a folder's or a repo's, or Ollama's blob. Nothing here opens it as a model."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from minicpm_edge.errors import ModelError
from minicpm_edge.files.model_files import read_model_json

OLLAMA = "ollama:"
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$", re.IGNORECASE)
_KIND = re.compile(r"(?:(?<![^-./])UD-)?[^-./]+$", re.IGNORECASE)
# Files that are not a model: a vision projector, and the `._` files that Finder leaves on foreign disks.
# An imatrix is a quantizer's statistics, unless the name also has a type such as Q4.
_NO_MODEL = re.compile(r"mmproj|(^|/)\.|^(?!.*q\d).*imatrix[^/]*$", re.IGNORECASE)
_LAYER = "application/vnd.ollama.image."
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
    models = (name for name in listing if name.lower().endswith(".gguf") and not _NO_MODEL.search(name))
    firsts = sorted({parts_of(name)[0] for name in models})
    return {name: "".join(_KIND.findall(_PART.sub(".gguf", name)[:-5])[:1]) for name in firsts}


def pick(wanted: str | None, listing: Iterable[str], where: str) -> list[str]:
    found, word = quantizations(listing), (wanted or "").lower()
    names = [name for name, kind in found.items() if not word or word in (kind.lower(), name.lower())]
    names = names or [name for name in found if re.search(rf"[-._/]{re.escape(word)}[-./]", name.lower())]
    if len(names) == 1:
        return parts_of(names[0])
    if not found:
        raise ModelError(f"{where} holds no GGUF file. Leave out the quantization.")
    choices = list(found.values()) if len(set(found.values())) == len(found) else list(found)
    raise ModelError(f"{where} holds the GGUFs {', '.join(choices)}. Name one of them, as in {where}:{choices[0]}.")


def _ollama_layers(name: str) -> list[tuple[str, Path]]:
    home = Path(os.environ.get("OLLAMA_MODELS") or "~/.ollama/models").expanduser()
    model, _, tag = name.removeprefix(OLLAMA).partition(":")
    place = f"{model if '/' in model else f'library/{model}'}/{tag or 'latest'}"
    for root in _MANIFESTS if ".." not in place else ():
        if os.path.isfile(manifest := home / root / place):
            layers = read_model_json(manifest).get("layers")
            return [
                (
                    str(layer.get("mediaType")).removeprefix(_LAYER),
                    home / "blobs" / re.sub(r"\W", "-", str(layer.get("digest"))),
                )
                for layer in (layers if isinstance(layers, list) else ())
                if isinstance(layer, dict)
            ]
    raise ModelError(
        f"Ollama has no model {name.removeprefix(OLLAMA)} in {home}. See `ollama list`, or set OLLAMA_MODELS."
    )


def ollama_model(name: str) -> tuple[Path, dict[str, Any]]:
    """Its GGUF, and its Modelfile's parameters. Ollama's template is in Go's language, and the GGUF has its own."""
    layers = _ollama_layers(name)
    blobs = [blob for kind, blob in layers if kind == "model"]
    if len(blobs) != 1 or not blobs[0].is_file():
        raise ModelError(f"{name} has no GGUF in Ollama's folder, or more than one. Run `ollama pull` for it again.")
    if other := next((kind for kind, _ in layers if kind not in ("model", "params", "template", "license")), None):
        raise ModelError(
            f"{name} has a layer of the kind {other}, which a converted model cannot hold. "
            f"To convert its base without that, pass {blobs[0]}."
        )
    return blobs[0], {k: v for kind, blob in layers if kind == "params" for k, v in read_model_json(blob).items()}
