"""The loaded model, as each API lists and describes it. None of this needs its weights."""

import hashlib
import time

from minicpm_edge.server.dialects.base import field
from minicpm_edge.server.dialects.ollama import moment
from minicpm_edge.server.fields import Body
from minicpm_edge.server.service import Service

_STARTED = int(time.time())
# Clients compare this with Ollama's own releases, to see what they may ask for.
OLLAMA_VERSION = "0.33.0"
_FOR_EVER_SECONDS = 1e9


def model(service: Service) -> Body:
    """With the fields of both OpenAI's and Anthropic's lists."""
    name, longest = service.name, service.engine.info.max_context
    openai = {"id": name, "object": "model", "created": _STARTED, "owned_by": "minicpm-edge"}
    anthropic = {"type": "model", "display_name": name, "created_at": moment(_STARTED), "lifecycle": "active"}
    return openai | anthropic | dict.fromkeys(("max_model_len", "max_input_tokens", "max_tokens"), longest)


def models(service: Service) -> Body:
    name = service.name
    return {"object": "list", "data": [model(service)], "has_more": False, "first_id": name, "last_id": name}


def _described(service: Service) -> Body:
    info = service.engine.info
    size = f"{info.parameters / 1e9:.1f}B" if info.parameters >= 1e9 else f"{info.parameters / 1e6:.3g}M"
    details = {"parent_model": "", "format": "safetensors", "family": "llama", "families": ["llama"]}
    details |= {"parameter_size": size, "quantization_level": "BF16" if info.bits == 16 else f"Q{info.bits}"}
    can = {"completion": True, "tools": info.can_call_tools, "thinking": info.can_think}
    return {"modified_at": moment(_STARTED), "details": details, "capabilities": [name for name in can if can[name]]}


def _tag(service: Service) -> Body:
    info, name = service.engine.info, service.name if ":" in service.name else f"{service.name}:latest"
    digest = hashlib.sha256(ascii((info.model, info.revision, info.file_bytes)).encode()).hexdigest()
    return {"name": name, "model": name, "size": info.file_bytes, "digest": digest} | _described(service)


def tags(service: Service) -> Body:
    return {"models": [_tag(service)]}


def running(service: Service) -> Body:
    info, left = service.engine.info, service.unloads_in
    if left is None and service.busy and (service.idle_seconds or 0) > 0:
        left = service.idle_seconds
    until = moment(time.time() + (_FOR_EVER_SECONDS if left is None else left))
    held = {"expires_at": until, "size_vram": info.file_bytes, "context_length": info.max_context}
    return {"models": [_tag(service) | held] if service.resident or service.busy else []}


def _check_named(service: Service, body: Body) -> None:
    service.check_model(field(body, "model", str, "")[:200] or field(body, "name", str, "")[:200], only_ours=True)


def show(service: Service, body: Body) -> Body:
    _check_named(service, body)
    info = service.engine.info
    facts = {
        "general.architecture": "llama",
        "general.basename": service.name.rpartition("/")[2],
        "general.parameter_count": info.parameters,
        "llama.context_length": info.max_context,
        "llama.vocab_size": info.vocab_size,
    }
    # Ollama's templates are Go's, and ours is not. Clients only look into it for the names of features.
    return _described(service) | {
        "model_info": facts,
        "template": "{{ .System }}" + ("{{ .Tools }}" if info.can_call_tools else "") + "{{ .Prompt }}",
        "parameters": f"num_ctx {info.max_context}",
    }


def pull(service: Service, body: Body) -> Body:
    _check_named(service, body)
    return {"status": "success"}
