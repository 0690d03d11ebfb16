"""MiniCPM5-2B with its DSpark draft, in MLX. These names are public, and nothing else is."""

from minicpm_edge import blas as _blas
from minicpm_edge.api.chat import Chat
from minicpm_edge.api.engine import Engine
from minicpm_edge.api.stream import Stream
from minicpm_edge.errors import ContextError, DownloadError, Error, InputError, ModelError, ServiceError
from minicpm_edge.events import (
    Done,
    Event,
    Memory,
    ModelInfo,
    Notice,
    Prefill,
    Progress,
    Reasoning,
    Reply,
    Round,
    Stats,
    Text,
    TokenLogprob,
    ToolCall,
    ToolCallDelta,
)
from minicpm_edge.options import Options

__version__ = "0.1.0"

__all__ = [
    "Chat",
    "ContextError",
    "Done",
    "DownloadError",
    "Engine",
    "Error",
    "Event",
    "InputError",
    "Memory",
    "ModelError",
    "ModelInfo",
    "Notice",
    "Options",
    "Prefill",
    "Progress",
    "Reasoning",
    "Reply",
    "Round",
    "ServiceError",
    "Stats",
    "Stream",
    "Text",
    "TokenLogprob",
    "ToolCall",
    "ToolCallDelta",
]

# None of the imports above loads MLX, so this still comes before it.
_blas.preload()
