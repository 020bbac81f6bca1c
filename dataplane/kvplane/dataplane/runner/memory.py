"""What one worker's part of a model takes, from its config alone."""

from kvplane.dataplane.models.config import ModelConfig

HOST_POOL_FRACTION = 0.5
"""Of free memory. The host's also serves the front end, the scheduler and other programs."""

TEMPORARIES = 4
"""Copies of a buffer that a step may hold, the sampler's included."""

FLOAT_BYTES = 4


def kv_bytes(config: ModelConfig, dtype_bytes: int) -> int:
    """Of one token in one layer, in a model whose dtype takes so many bytes."""
    return 2 * config.num_key_value_heads * config.head_dim * (1 if config.fp8_kv else dtype_bytes)


def block_bytes(config: ModelConfig, block_size: int, dtype_bytes: int) -> int:
    return config.groups.layers * block_size * kv_bytes(config, dtype_bytes)


def step_bytes(config: ModelConfig, vocab_size: int, tokens: int, rows: int) -> int:
    """An upper estimate of the largest step's activations. Logits span the whole vocabulary."""
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads + 1)
    per_token = 2 * config.hidden_size + heads * config.head_dim + config.intermediate_size
    floats = tokens * per_token + min(rows, tokens) * (per_token + vocab_size)
    token_counts = rows * vocab_size  # behind the penalties, and as wide as floats
    return (TEMPORARIES * floats + token_counts) * FLOAT_BYTES
