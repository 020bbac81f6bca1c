"""Spans of time as columns, in microseconds since 1970, and sums over them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvplane.contract.footprint import Column
from kvplane.contract.snapshot import Mask

Amounts = NDArray[np.float64]


@dataclass(frozen=True)
class Spans:
    request: Column  # whose each is
    start: Column
    end: Column
    value: NDArray[Any]  # what holds throughout it, such as an amount

    def __len__(self) -> int:
        return len(self.request)

    def __getitem__(self, rows: Mask | Column) -> "Spans":
        return Spans(self.request[rows], self.start[rows], self.end[rows], self.value[rows])

    def __add__(self, other: "Spans") -> "Spans":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Spans(*map(np.concatenate, pairs))

    @property
    def length(self) -> Column:
        return self.end - self.start

    def counted(self) -> "Spans":
        return replace(self, value=np.ones(len(self), np.int64))

    def within(self, start: int | Column, end: int | Column) -> "Spans":
        clipped = replace(self, start=np.maximum(self.start, start), end=np.minimum(self.end, end))
        return clipped[clipped.length > 0]

    def cut(self, width: int) -> "Spans":
        """In pieces, none of which crosses a multiple of `width`."""
        first = self.start // width
        counts = np.maximum((self.end - 1) // width - first + 1, 0)
        rows = np.arange(len(self)).repeat(counts)
        place = first[rows] + np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
        return self[rows].within(place * width, (place + 1) * width)

    def total_at(self, times: Column) -> NDArray[Any]:
        """For each time, the sum of the values of the spans that it is in."""
        edges = np.concatenate((self.start, self.end))
        order = edges.argsort()
        totals = np.concatenate(([0], np.concatenate((self.value, -self.value))[order].cumsum()))
        return totals[edges[order].searchsorted(times, side="right")]


def overlap(
    spans: Spans,
    others: Spans,
    *,
    clock: Callable[[Column], Amounts] | None = None,
    groups: Column | None = None,
) -> Amounts:
    """For each span, the sum over `others` of their value times the time that the two share.

    A `clock` maps the times to another scale first. `groups` has a number for each request, and
    only spans of one group meet.
    """
    times = np.concatenate((spans.start, spans.end, others.start, others.end))
    steps = np.concatenate((np.zeros(2 * len(spans)), others.value, -others.value))
    owners = np.concatenate((spans.request, spans.request, others.request, others.request))
    order = times.argsort() if groups is None else np.lexsort((times, groups[owners]))
    passed = np.diff(clock(times[order]) if clock else times[order])
    so_far = np.zeros(len(times))
    so_far[order[1:]] = (steps[order].cumsum()[:-1] * passed).cumsum()
    return np.maximum(so_far[len(spans) : 2 * len(spans)] - so_far[: len(spans)], 0)
