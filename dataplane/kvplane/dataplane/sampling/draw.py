"""Draws a token for each row of logits."""

from collections.abc import Sequence

from torch import Tensor

from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.kernels.sampling import draw

Draw = tuple[SamplingParams, int]
"""How to sample, and the position that the new token takes."""


def sample(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    return draw(logits, [how for how, _ in draws], [position for _, position in draws])
