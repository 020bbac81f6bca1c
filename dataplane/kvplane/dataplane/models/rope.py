"""Rotary frequencies, and the ways of stretching them over a longer context."""

import math

import torch
from torch import Tensor

from kvplane.dataplane.models.blocks.attention import Rope


def frequencies(rope: Rope, head_size: int) -> Tensor:
    """Radians per position, for each pair of the dimensions that are turned.

    Those are a head's first. `proportional` pairs the whole head, and turns the first pairs.
    """
    turned = int(head_size * rope.partial_rotary_factor)
    width = head_size if rope.rope_type == "proportional" else turned
    plain: Tensor = 1.0 / rope.rope_theta ** (torch.arange(0, width, 2).float() / width)
    if rope.rope_type == "proportional":
        plain[turned // 2 :] = 0
        return plain / rope.factor
    factors = torch.tensor(rope.frequency_factors or 1.0)
    if rope.rope_type == "default":
        return plain / factors
    return torch.lerp(plain, plain / rope.factor, _stretch(rope, plain).clamp(0, 1)) / factors


def amplitude(rope: Rope) -> float:
    """What rotated queries and keys are multiplied by."""
    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1.0))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth


def _stretch(rope: Rope, plain: Tensor) -> Tensor:
    """For each frequency, 0 or less to keep it, and 1 or more to divide it by the factor."""
    turns_per_radian = rope.original_max_position_embeddings / (2 * math.pi)
    if rope.rope_type == "linear":
        return torch.ones_like(plain)
    if rope.rope_type == "llama3":
        band = max(rope.high_freq_factor - rope.low_freq_factor, 1e-9)
        return (rope.high_freq_factor - plain * turns_per_radian) / band
    assert rope.rope_type == "yarn"
    first, last = (
        len(plain) * math.log(turns_per_radian / turns, rope.rope_theta)
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * len(plain) - 1)
    return (torch.arange(len(plain)) - first) / ((last - first) or 0.001)
