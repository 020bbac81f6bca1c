"""A checkpoint as the loader sees it, whatever its files: a stored weight for each name."""

from typing import Protocol

import torch

from kvplane.kernels.formats import Format
from kvplane.kernels.weights import Weight


class StoredWeight(Protocol):
    @property
    def shape(self) -> tuple[int, ...]:
        """Of its values, once they are dequantised."""

    @property
    def format(self) -> Format | None:
        """None unless it is quantised."""

    def read(self, taken: tuple[range, ...], dtype: torch.dtype) -> Weight:
        """That stretch of each axis. If quantised, in `format.from_column` of its first column."""


Checkpoint = dict[str, StoredWeight]
"""By the names that transformers gives the tensors of a text model that is not quantised."""
