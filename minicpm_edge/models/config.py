"""The sizes of the two models. Field names are those of their config.json."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class StackConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    rope_theta: float


@dataclass(frozen=True, kw_only=True)
class TargetConfig(StackConfig):
    max_position_embeddings: int
    tie_word_embeddings: bool


@dataclass(frozen=True, kw_only=True)
class DraftConfig(StackConfig):
    block_size: int
    mask_token_id: int
    markov_rank: int
    num_target_layers: int
    target_layer_ids: tuple[int, ...]
