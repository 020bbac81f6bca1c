"""A step's work lists for its recurrent layers.

A row's state is written at its stops: after each token that has a checkpoint, and after its last.
"""

from typing import NamedTuple

import numpy as np

from kvplane.kernels.cuda.lists import longest_first, spread
from kvplane.kernels.layout import NO_CHECKPOINT, Indices, Layout

CONVOLVE_TOKENS = 8
"""In a run, which one block convolves."""

STOP_WORDS = 2
STATE_WORDS = {"convolutions": 6, "scans": 4}
"""The sizes of ConvolveWork and RowWork."""


class StateWork(NamedTuple):
    """The rows of the grids."""

    convolutions: int = 0
    scans: int = 0

    @classmethod
    def most(cls, tokens: int, rows: int) -> "StateWork":
        """Enough for any step of up to so many tokens and rows."""
        rows = min(rows, tokens)
        return cls(convolutions=rows + (tokens - rows) // CONVOLVE_TOKENS, scans=rows)


class StateLists(NamedTuple):
    convolutions: Indices
    scans: Indices
    entries: Indices  # the state tables, then the stops


def state_entries(layout: Layout, tables: int = 0) -> int:
    """The length of `StateLists.entries`, if the layout had at least so many tables."""
    own_tables, blocks = layout.state_tables.shape
    return max(own_tables, tables) * (blocks + STOP_WORDS) if own_tables else 0


def state_lists(layout: Layout, first_entry: int) -> StateLists:
    """The lists name a table or a stop by its place, with `entries` placed at `first_entry`."""
    firsts = layout.row_offsets[:-1]
    ends = layout.row_offsets[1:]
    count, blocks = layout.state_tables.shape
    table_places = first_entry + blocks * np.arange(count)
    own_places = table_places[: len(ends)]

    marked = np.flatnonzero(layout.checkpoints != NO_CHECKPOINT)
    stop_ends = np.concatenate((marked + 1, ends))
    stop_tables = np.concatenate((table_places[layout.checkpoints[marked]], own_places))
    order = stop_ends.argsort(kind="stable")  # so a row's own table follows its last checkpoint
    stops = np.array([stop_ends[order], stop_tables[order]]).T
    stops_before = stops[:, 0].searchsorted(layout.row_offsets, side="right")
    stop_places = first_entry + count * blocks + STOP_WORDS * stops_before

    sources = np.where(layout.positions[firsts] > 0, own_places, -1)
    rows = np.array([firsts, sources, stop_places[:-1], stop_places[1:]]).T
    row, run = spread(-(-(ends - firsts) // CONVOLVE_TOKENS))
    run_firsts = firsts[row] + run * CONVOLVE_TOKENS
    run_ends = np.minimum(run_firsts + CONVOLVE_TOKENS, ends[row])
    return StateLists(
        convolutions=np.column_stack((rows[row], run_firsts, run_ends)),
        scans=longest_first(rows, ends - firsts),
        entries=np.concatenate((layout.state_tables.reshape(-1), stops.reshape(-1))),
    )
