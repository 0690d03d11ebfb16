"""The tensors that a config calls for, with their unpacked shapes."""

from minicpm_edge.models.config import DraftConfig, StackConfig, TargetConfig

Shapes = dict[str, tuple[int, ...]]


def _layers(config: StackConfig, prefix: str, qk_norm: bool) -> Shapes:
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    layer: Shapes = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    if qk_norm:
        layer |= {"self_attn.q_norm": (config.head_dim,), "self_attn.k_norm": (config.head_dim,)}
    indices = range(config.num_hidden_layers)
    return {f"{prefix}.{index}.{name}.weight": shape for index in indices for name, shape in layer.items()}


def target_shapes(config: TargetConfig) -> Shapes:
    table = (config.vocab_size, config.hidden_size)
    return {
        "model.embed_tokens.weight": table,
        **_layers(config, "model.layers", qk_norm=False),
        "model.norm.weight": (config.hidden_size,),
        **({} if config.tie_word_embeddings else {"lm_head.weight": table}),
    }


def draft_shapes(config: DraftConfig) -> Shapes:
    hidden = config.hidden_size
    return {
        "fc.weight": (hidden, hidden * len(config.target_layer_ids)),
        "hidden_norm.weight": (hidden,),
        **_layers(config, "layers", qk_norm=True),
        "norm.weight": (hidden,),
        "markov_head.markov_w1.weight": (config.vocab_size, config.markov_rank),
        "markov_head.markov_w2.weight": (config.vocab_size, config.markov_rank),
        "confidence_head.proj.weight": (1, hidden + config.markov_rank),
        "confidence_head.proj.bias": (1,),
    }


def is_matrix(shape: tuple[int, ...]) -> bool:
    """Whether a tensor is one that may be packed. The confidence head's single row never is."""
    return len(shape) == 2 and shape[0] > 1
