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

    token_ids: Indices  # -1 - r stands for the token that the step before drew in its row r
    positions: Indices  # by token
    blocks: Indices  # [groups, tokens]: the block that takes a token's keys and values
    row_offsets: Indices  # row r has tokens row_offsets[r] up to row_offsets[r + 1]
    block_tables: Indices  # [groups, rows, position // block size]; 0 where no token looks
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
        windows: Sequence[int] = (0,),
    ) -> "Layout":
        """`windows` has each group's window, or 0. A row's table interleaves those of the groups.

        Entries that lie wholly behind a window are not read.
        """
        assert min(lengths) > 0
        assert min(starts) >= 0
        assert sum(lengths) == len(token_ids)
        offsets, begins = np.array([0, *accumulate(lengths)], np.int32), np.array(starts, np.int32)
        groups, rows = len(windows), np.arange(len(starts)).repeat(lengths)
        positions = np.arange(len(token_ids), dtype=np.int32) + (begins - offsets[:-1])[rows]
        used = ((positions[offsets[1:] - 1] // block_size + 1) * groups).tolist()
        interleaved = np.zeros((len(starts), max(used)), np.int32)
        for row, (table, count) in enumerate(zip(block_tables, used, strict=True)):
            assert len(table) >= count
            interleaved[row, :count] = table[:count]
        tables = np.ascontiguousarray(
            interleaved.reshape(len(starts), -1, groups).transpose(2, 0, 1)
        )
        for group, window in enumerate(windows):
            if window:
                first = (begins - window + 1) // block_size
                tables[group][np.arange(tables.shape[2]) < first[:, None]] = 0
        return cls(
            token_ids=np.array(token_ids, np.int32),
            positions=positions,
            blocks=np.ascontiguousarray(tables[:, rows, positions // block_size]),
            row_offsets=offsets,
            block_tables=tables,
            sampled=np.array(sampled, np.int32),
        )

    @property
    def drawn_rows(self) -> int:
        """The token ids stand for none but the first so many tokens of the step before."""
        return -int(self.token_ids.min(initial=0))


def first_seen(position: int, window: int) -> int:
    """The earliest position that the token at `position` attends to."""
    return max(0, position - window + 1) if window else 0


def all_below(indices: Indices, limit: int) -> bool:
    return bool(indices.view("uint32").max(initial=0) < limit)  # A negative index reads as huge.
