"""Where a step's tokens sit: index arrays that are built once and read by every layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class Layout:
    """A row is one request's chunk of consecutive tokens. Chunks lie end to end."""

    token_ids: Indices
    positions: Indices  # by token
    blocks: Indices  # by token: the block that takes its keys and values
    row_offsets: Indices  # row r has tokens row_offsets[r] up to row_offsets[r + 1]
    block_tables: Indices  # [rows, longest table], padded with zeros
    sampled: Indices  # the tokens whose logits are wanted

    @classmethod
    def of(
        cls,
        token_ids: Sequence[int],
        starts: Sequence[int],
        lengths: Sequence[int],
        block_tables: Sequence[Sequence[int]],
        sampled: Sequence[int],
        block_size: int,
    ) -> "Layout":
        assert min(lengths) > 0
        assert min(starts) >= 0
        assert sum(lengths) == len(token_ids)
        spans = [range(start, start + n) for start, n in zip(starts, lengths, strict=True)]
        used = [span[-1] // block_size + 1 for span in spans]
        tables = np.zeros((len(spans), max(used)), np.int32)
        for row, (table, count) in enumerate(zip(block_tables, used, strict=True)):
            assert len(table) >= count
            tables[row, :count] = table[:count]
        positions = np.array([position for span in spans for position in span], np.int32)
        rows = np.arange(len(spans)).repeat(lengths)
        return cls(
            token_ids=np.array(token_ids, np.int32),
            positions=positions,
            blocks=tables[rows, positions // block_size],
            row_offsets=np.array([0, *accumulate(lengths)], np.int32),
            block_tables=tables,
            sampled=np.array(sampled, np.int32),
        )
