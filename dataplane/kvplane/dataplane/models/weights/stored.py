"""A checkpoint as the loader sees it, whatever its files: a stored weight for each name."""

from dataclasses import dataclass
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


@dataclass(frozen=True)
class Rows:
    """A StoredWeight that is some rows of another. If they have a step, it must take one."""

    whole: StoredWeight
    rows: range

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.whole.shape[1:]

    @property
    def format(self) -> Format | None:
        return self.whole.format

    def read(self, taken: tuple[range, ...], dtype: torch.dtype) -> Weight:
        rows, *others = taken
        return self.whole.read((self.rows[rows.start : rows.stop], *others), dtype)


@dataclass(frozen=True)
class Columns:
    """A StoredWeight that is some columns of a matrix. Its format must allow that cut."""

    whole: StoredWeight
    columns: range

    @property
    def shape(self) -> tuple[int, ...]:
        return self.whole.shape[0], len(self.columns)

    @property
    def format(self) -> Format | None:
        return self.whole.format and self.whole.format.from_column(self.columns.start)

    def read(self, taken: tuple[range, ...], dtype: torch.dtype) -> Weight:
        rows, columns = taken
        return self.whole.read((rows, self.columns[columns.start : columns.stop]), dtype)


Checkpoint = dict[str, StoredWeight]
"""By the names that transformers gives the tensors of a text model that is not quantised.

But each expert has matrices of its own, and each layer its part of a table of per-layer embeddings.
"""
