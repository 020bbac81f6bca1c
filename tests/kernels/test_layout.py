"""The index arrays of a step, in numbers small enough to work by hand."""

from array import array

import pytest

from kvplane.kernels.layout import Layout


def test_tables_lie_end_to_end_and_are_cleared_behind_the_window():
    """Blocks hold 2 tokens. Group 1 slides, and a token at position 5 sees back to position 3."""
    tables = [array("i", [10, -1, 11, 21, 12, 22]), array("i", [13, 23, 14, 24])]
    layout = Layout.of([7, 8, 9], [5, 1], [1, 2], tables, [], block_size=2, windows=(0, 3))
    assert layout.block_tables.tolist() == [10, 0, 11, 21, 12, 22, 13, 23, 14, 24]
    assert layout.table_offsets.tolist() == [0, 6, 10]
    assert layout.block_tables[layout.entries].tolist() == [12, 13, 14]
    assert tables[0][1] == -1


def test_a_row_cannot_run_into_the_next_rows_table():
    with pytest.raises(AssertionError, match="a short table"):
        Layout.of([7, 8], [2, 0], [1, 1], [[10], [11]], [], block_size=2)
