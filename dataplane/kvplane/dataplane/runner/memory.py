"""What one worker's part of a model takes, from its config alone."""

from kvplane.dataplane.models.config import ModelConfig

HOST_POOL_FRACTION = 0.5
"""Of free memory. The host's also serves the front end, the scheduler and other programs."""

TEMPORARIES = 4
"""Copies of a buffer that a step may hold, the sampler's included."""

FLOAT_BYTES = 4


def kv_bytes(config: ModelConfig, dtype_bytes: int) -> int:
    """Of one token in all layers, in a model whose dtype takes so many bytes."""
    heads = (attention.heads for attention in config.attentions if not attention.borrows)
    return 2 * sum(each.kv * each.size for each in heads) * config.cache_itemsize(dtype_bytes)


def block_bytes(config: ModelConfig, block_size: int, dtype_bytes: int) -> int:
    return config.cache_map.block_bytes(block_size, config.cache_itemsize(dtype_bytes))


def side_bytes(draft_model: ModelConfig, block_size: int, dtype_bytes: int) -> int:
    """What it keeps beside each of the target's blocks: a block for each of its layer groups."""
    groups = len(draft_model.cache_map.groups.windows)
    return groups * block_bytes(draft_model, block_size, dtype_bytes)


def step_bytes(config: ModelConfig, vocab_size: int, tokens: int, rows: int, draws: int) -> int:
    """An upper estimate of the largest step's activations. Logits span the whole vocabulary."""
    hidden = config.hidden_size
    mixers = {layer.mixer.floats_per_token for layer in config.layers}
    mlps = {layer.mlp.floats_per_token(hidden) for layer in config.layers}
    per_token = 2 * hidden + sum(mixers) + sum(mlps)
    floats = tokens * per_token + draws * (per_token + vocab_size)
    token_counts = rows * vocab_size  # behind the penalties, and as wide as floats
    return (TEMPORARIES * floats + token_counts) * FLOAT_BYTES
