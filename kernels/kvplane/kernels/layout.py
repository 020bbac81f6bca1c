"""Where a step's tokens sit: index arrays that are built once and read by every layer."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from kvplane.kernels.images import AXES, Images, Piece, Span

Indices = NDArray[np.int32]

NO_CHECKPOINT = -1
_STATELESS = np.empty((0, 0), np.int32)


@dataclass(frozen=True, slots=True)
class Layout:
    """A row is one request's chunk of consecutive tokens. Chunks lie end to end, and so do tables.

    The token at position p of row r has the keys and values of layer group g in the block
    `block_tables[table_offsets[r] + p // block_size * groups + g]`.

    With recurrent layers, row r's state is in the blocks `state_tables[r]`, and a step takes it on
    in place. Further tables each get a copy of a row's state as it is just after some token, for
    the prefix cache. No two tables share a block.
    """

    token_ids: Indices  # -1 - r stands for the token that the step before drew in its row r
    positions: Indices  # by token
    entries: Indices  # by token: where in `block_tables` its block of group 0 is
    row_offsets: Indices  # row r has tokens row_offsets[r] up to row_offsets[r + 1]
    table_offsets: Indices  # and the same for its table
    block_tables: Indices  # 0 behind a window
    groups: int
    sampled: Indices  # the tokens whose logits are wanted
    state_tables: Indices  # [tables, blocks of a state]
    checkpoints: Indices  # by token: the table that gets the state after it, or NO_CHECKPOINT
    images: Images | None = None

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
        states: Sequence[Sequence[int]] = (),
        checkpoints: Mapping[int, Sequence[int]] | None = None,
        spans: Mapping[int, Sequence[Span]] | None = None,
        image_token_id: int = 0,
    ) -> "Layout":
        """`windows` has each group's window, or 0. Entries wholly behind a window are not read.

        `states` has each row's blocks, and `checkpoints` go by index in `token_ids`. `spans` has,
        by row, all the images of its prompt. Their tokens' ids become `image_token_id`.
        """
        assert min(lengths) > 0
        assert min(starts) >= 0
        assert sum(lengths) == len(token_ids)
        assert len(starts) == len(lengths) == len(block_tables)
        groups = len(windows)
        joined = array("i")
        for table in block_tables:
            joined.extend(table)  # one memcpy, if the table is an array too
        tables = np.frombuffer(joined, np.int32)
        table_offsets = _indices(accumulate(map(len, block_tables), initial=0))
        row_offsets = _indices(accumulate(lengths, initial=0))
        begins = _indices(starts)
        counts = _indices(lengths)
        positions = (begins - row_offsets[:-1]).repeat(counts)
        positions += np.arange(len(positions), dtype=np.int32)
        entries = table_offsets[:-1].repeat(counts) + positions // block_size * groups
        assert (entries[row_offsets[1:] - 1] + groups <= table_offsets[1:]).all(), "a short table"
        for window in set(windows) - {0}:
            behind = np.maximum(0, begins - window + 1) // block_size
            sliding = [group for group in range(groups) if windows[group] == window]
            _clear(tables.reshape(-1, groups), table_offsets // groups, behind, sliding)
        state_tables = _STATELESS
        by_token = _STATELESS.reshape(-1)
        if states:
            assert len(states) == len(starts)
            checkpoints = checkpoints or {}
            state_tables = np.array([*states, *checkpoints.values()], np.int32)
            by_token = np.full(len(positions), NO_CHECKPOINT, np.int32)
            by_token[list(checkpoints)] = range(len(states), len(state_tables))
        ids = _indices(token_ids)
        images = None
        if spans:
            images = Images.of(spans, positions, row_offsets)
            for piece in images.pieces:
                ids[piece.tokens] = image_token_id
        return cls(
            token_ids=ids,
            positions=positions,
            entries=entries,
            row_offsets=row_offsets,
            table_offsets=table_offsets,
            block_tables=tables,
            groups=groups,
            sampled=_indices(sampled),
            state_tables=state_tables,
            checkpoints=by_token,
            images=images,
        )

    @property
    def image_pieces(self) -> tuple[Piece, ...]:
        return self.images.pieces if self.images else ()

    @property
    def last_seen(self) -> Indices:
        """By token: the last position that it sees where attention is bidirectional."""
        return self.images.last_seen if self.images else self.positions

    @property
    def rotary_positions(self) -> Indices:
        """[tokens, AXES], for `Rotations` that have axes."""
        if self.images:
            return self.images.rotary_positions
        return self.positions[:, None].repeat(AXES, axis=1)

    @property
    def drawn_rows(self) -> int:
        """The token ids stand for none but the first so many tokens of the step before."""
        return -int(self.token_ids.min(initial=0))


def first_seen(position: int, window: int) -> int:
    """The earliest position that the token at `position` attends to."""
    return max(0, position - window + 1) if window else 0


def all_below(indices: Indices, limit: int) -> bool:
    return bool(indices.view("uint32").max(initial=0) < limit)  # A negative index reads as huge.


def _indices(values: Iterable[int]) -> Indices:
    return np.fromiter(values, np.int32)


def _clear(tables: Indices, offsets: Indices, counts: Indices, groups: list[int]) -> None:
    """Zero these groups' first `counts[r]` entries in each row's table."""
    stretches = np.stack((counts, np.diff(offsets) - counts), axis=1).reshape(-1)
    kept = np.tile(_indices((0, 1)), len(counts)).repeat(stretches)
    for group in groups:
        tables[:, group] *= kept
