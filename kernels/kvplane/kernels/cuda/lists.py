"""What the work lists of attention and of recurrent layers are both made with."""

import numpy as np

from kvplane.kernels.layout import Indices


def spread(counts: Indices) -> tuple[Indices, Indices]:
    """For `counts[r]` items of each row r: every item's row, and its number in the row."""
    row = np.arange(len(counts), dtype=np.int32).repeat(counts)
    index = np.arange(len(row)) - (counts.cumsum() - counts)[row]
    return row, index


def longest_first(work: Indices, cost: Indices) -> Indices:
    """Blocks start in the order of the list, and a long one that starts late ends alone."""
    return work[(-cost).argsort(kind="stable")]
