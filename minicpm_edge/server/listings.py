"""The loaded model, as each API lists and describes it. None of this needs its weights."""

import hashlib
import time

from minicpm_edge.server.dialects.base import field
from minicpm_edge.server.dialects.ollama import moment
from minicpm_edge.server.fields import Body
from minicpm_edge.server.state import ServerState

_STARTED = int(time.time())
# Clients compare this with Ollama's own releases, to see what they may ask for.
OLLAMA_VERSION = "0.33.0"
_FOR_EVER_SECONDS = 1e9


def model(state: ServerState) -> Body:
    """With the fields of both OpenAI's and Anthropic's lists."""
    name, longest = state.name, state.engine.info.max_context
    openai = {"id": name, "object": "model", "created": _STARTED, "owned_by": "minicpm-edge"}
    anthropic = {"type": "model", "display_name": name, "created_at": moment(_STARTED), "lifecycle": "active"}
    return openai | anthropic | dict.fromkeys(("max_model_len", "max_input_tokens", "max_tokens"), longest)


def models(state: ServerState) -> Body:
    name = state.name
    return {"object": "list", "data": [model(state)], "has_more": False, "first_id": name, "last_id": name}


def _described(state: ServerState) -> Body:
    info = state.engine.info
    size = f"{info.parameters / 1e9:.1f}B" if info.parameters >= 1e9 else f"{info.parameters / 1e6:.3g}M"
    details = {"parent_model": "", "format": "safetensors", "family": "llama", "families": ["llama"]}
    details |= {"parameter_size": size, "quantization_level": "BF16" if info.bits == 16 else f"Q{info.bits}"}
    can = {"completion": True, "tools": info.can_call_tools, "thinking": info.can_think}
    return {"modified_at": moment(_STARTED), "details": details, "capabilities": [name for name in can if can[name]]}


def _tag(state: ServerState) -> Body:
    info, name = state.engine.info, state.name if ":" in state.name else f"{state.name}:latest"
    digest = hashlib.sha256(ascii((info.model, info.revision, info.file_bytes)).encode()).hexdigest()
    return {"name": name, "model": name, "size": info.file_bytes, "digest": digest} | _described(state)


def tags(state: ServerState) -> Body:
    return {"models": [_tag(state)]}


def running(state: ServerState) -> Body:
    info, left = state.engine.info, state.unloads_in
    if left is None and state.busy and (state.idle_seconds or 0) > 0:
        left = state.idle_seconds
    until = moment(time.time() + (_FOR_EVER_SECONDS if left is None else left))
    held = {"expires_at": until, "size_vram": info.file_bytes, "context_length": info.max_context}
    return {"models": [_tag(state) | held] if state.resident or state.busy else []}


def _check_named(state: ServerState, body: Body) -> None:
    state.check_model(field(body, "model", str, "")[:200] or field(body, "name", str, "")[:200], only_ours=True)


def show(state: ServerState, body: Body) -> Body:
    _check_named(state, body)
    info = state.engine.info
    facts = {
        "general.architecture": "llama",
        "general.basename": state.name.rpartition("/")[2],
        "general.parameter_count": info.parameters,
        "llama.context_length": info.max_context,
        "llama.vocab_size": info.vocab_size,
    }
    # Ollama's templates are Go's, and ours is not. Clients only look into it for the names of features.
    return _described(state) | {
        "model_info": facts,
        "template": "{{ .System }}" + ("{{ .Tools }}" if info.can_call_tools else "") + "{{ .Prompt }}",
        "parameters": f"num_ctx {info.max_context}",
    }


def pull(state: ServerState, body: Body) -> Body:
    _check_named(state, body)
    return {"status": "success"}
