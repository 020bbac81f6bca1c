"""Random weights for `--load-format dummy`, with which a model is timed from its config alone."""

import math
import zlib

import torch

from kvplane.dataplane.models.weights.checkpoint import ReadTensor
from kvplane.dataplane.models.weights.shard import Shard
from kvplane.kernels.random_weights import random_matrix
from kvplane.kernels.weights import Quantised, Weight, joined

VECTOR_SPREAD = 0.1
"""Of any tensor that is no matrix, around its centre."""


def dummy_weights(shard: Shard, dtype: torch.dtype, device: torch.device) -> ReadTensor:
    """A tensor is seeded by its name and then cut, so any number of workers hold the same model."""
    cuts = shard.cuts
    generator = torch.Generator(device)

    def read(name: str, shape: tuple[int, ...]) -> Weight:
        cut = cuts[name]
        generator.manual_seed(zlib.crc32(name.encode()))
        if len(shape) == 2:
            whole = random_matrix(cut.shape, shard.whole.format_of(name), dtype, generator)
        else:
            centre = _centre(name, cut.shape, shard.whole.traits.norm_offset)
            whole = torch.empty(cut.shape, dtype=dtype, device=device)
            whole.uniform_(centre - VECTOR_SPREAD, centre + VECTOR_SPREAD, generator=generator)
        if whole.shape == shape:
            return whole
        return joined([_copied(whole, piece) for piece in cut.pieces])

    return read


def _centre(name: str, shape: tuple[int, ...], norm_offset: float) -> float:
    """What leaves a layer's input about as it is."""
    if "norm" in name:
        return 1 if name.endswith("linear_attn.norm.weight") else 1 - norm_offset
    if name.endswith("conv1d.weight"):
        return 1 / math.sqrt(shape[-1])
    return 1 if name.endswith(("scale", "layer_scalar", ".D")) else 0


def _copied(whole: Weight, piece: tuple[range, ...]) -> Weight:
    """A view would keep the whole in memory."""
    index = tuple(slice(axis.start, axis.stop) for axis in piece)
    if isinstance(whole, Quantised):
        return whole[index[0]].columns(piece[1])
    return whole[index].clone()
