"""Sorts layers into groups of one size, so that blocks of one size serve them all."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

COST_OF_A_GROUP = 0.01
"""Each group adds a block table to every request. That counts as this fraction of wasted KV."""


@dataclass(frozen=True)
class LayerGroups:
    """A group's layers share a window. The last group of each window may have spare places."""

    layers: int  # in each group
    windows: tuple[int, ...]  # by group, with 0, for full attention, first
    places: tuple[tuple[int, int], ...]  # by layer: its group, and its index there

    @classmethod
    def of(cls, windows: Sequence[int]) -> "LayerGroups":
        """Group layers, given the window of each."""
        counts = dict(sorted(Counter(windows).items()))
        size = min(range(1, max(counts.values()) + 1), key=lambda size: _cost(counts, size))
        by_group = [w for w, count in counts.items() for _ in range(math.ceil(count / size))]
        next_place = {window: by_group.index(window) * size for window in counts}
        places = []
        for window in windows:
            places.append(divmod(next_place[window], size))
            next_place[window] += 1
        return cls(size, tuple(by_group), tuple(places))


def _cost(counts: dict[int, int], size: int) -> float:
    """A short request pays for every spare place, and a long one for those of the widest window."""
    groups = {window: math.ceil(count / size) for window, count in counts.items()}
    widest = 0 if 0 in counts else max(counts)
    short = sum(groups.values()) * size / sum(counts.values())
    long = groups[widest] * size / counts[widest]
    return (short + long) / 2 + COST_OF_A_GROUP * sum(groups.values())
