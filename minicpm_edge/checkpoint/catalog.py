"""The models that have names, and the draft that goes with each."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from minicpm_edge.models.config import TargetConfig

TARGETS = {
    "8bit": "mlx-community/MiniCPM5-2B-8bit",
    "4bit": "openbmb/MiniCPM5-2B-MLX",
    "bf16": "openbmb/MiniCPM5-2B",
    "demo": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
MINICPM5_DRAFT = "openbmb/MiniCPM5-2B-DSpark"
DEMO_DRAFT = str(Path(__file__).parent.parent / "demo")

_DRAFTS = {
    # vocabulary, hidden size, MLP size, layers, heads, key-value heads
    (130560, 2048, 6144, 42, 16, 2): MINICPM5_DRAFT,
    (49152, 576, 1536, 30, 9, 3): DEMO_DRAFT,
}


def draft_for(config: "TargetConfig") -> str | None:
    """By shape and not by name, so that conversions and fine-tunes get the draft too."""
    shape = (config.vocab_size, config.hidden_size, config.intermediate_size, config.num_hidden_layers)
    return _DRAFTS.get((*shape, config.num_attention_heads, config.num_key_value_heads))
