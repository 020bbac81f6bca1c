"""Random weights for `--load-format dummy`, with which a model is timed from its config alone."""

import zlib

import torch
from torch import Tensor

from kvplane.dataplane.models.weights.checkpoint import ReadTensor
from kvplane.dataplane.models.weights.shard import Shard

VECTOR_SPREAD = 0.1
"""Of biases around 0, and of the norms' gains around 1."""


def dummy_weights(shard: Shard, dtype: torch.dtype, device: torch.device) -> ReadTensor:
    """A tensor is seeded by its name and then cut, so any number of workers hold the same model."""
    cuts = shard.cuts()
    generator = torch.Generator(device)

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        whole = torch.empty(cuts[name].shape, dtype=dtype, device=device)
        # A matrix of variance 1 / inputs keeps the size of what it multiplies.
        spread = (3 / whole.shape[1]) ** 0.5 if whole.dim() == 2 else VECTOR_SPREAD
        centre = 1 - shard.whole.traits.norm_offset if name.endswith("norm.weight") else 0
        generator.manual_seed(zlib.crc32(name.encode()))
        whole.uniform_(centre - spread, centre + spread, generator=generator)
        # A view of a part would keep the whole in memory.
        return whole if whole.shape == shape else whole[cuts[name].index].clone()

    return read
