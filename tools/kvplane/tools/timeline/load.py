"""Each node's KV use and queue depth over a window, as the peak in each of its buckets.

A load holds until the same node records the next. Where a node has no record, there is no value.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from kvplane.common.errors import MalformedError
from kvplane.contract.record.segment import NewerFormatError, Segment
from kvplane.controlplane.audit.store.projection import entry_ns, utc
from kvplane.controlplane.audit.store.tables import PAYLOAD, PEAKS, segments
from kvplane.tools.timeline.filters import of_node
from kvplane.tools.timeline.window import Window, to_ms

BUCKETS = 600
MOST_NODES = 16

# Up to this many segments are read step by step. A segment's row has only its peaks.
_MOST_DECODED = 60
# Of the pauses between segments, this many are looked into, the shortest first.
_MOST_PAUSES = 600
# A segment opens only when a step has ended, so a busy node's segments lie a step apart.
_LONGEST_STEP = timedelta(minutes=2)
# From here on a bucket is longer than most steps, so each of a busy node's has a segment.
_LONG_WINDOW = timedelta(hours=1)


class _Level(NamedTuple):
    start_ms: float
    end_ms: float
    kv: float
    running: int
    waiting: int
    gap: bool


class _Run(NamedTuple):
    """One process. Its name is not enough, since earlier releases gave a host's nodes one name."""

    node: str
    epoch: str


class _Pause(NamedTuple):
    """Between two segments."""

    run: _Run
    after: datetime  # when the first of them opened
    start_ms: float
    end_ms: float


_Levels = dict[_Run, list[_Level]]
_SERIES = _Level._fields[2:]


def load(connection: sa.Connection, window: Window, node: str) -> dict[str, Any]:
    """Of too many nodes, those with the longest queues. `node` may be a host, or empty for all."""
    near = _near(connection, window, of_node(connection, segments, node) if node else sa.true())
    some = connection.scalars(sa.select(segments.c.opened_at).where(near).limit(_MOST_DECODED + 1))
    few = len(some.all()) <= _MOST_DECODED
    runs = _by_step(connection, near) if few else _by_segment(connection, near, window)
    peaks: dict[str, np.ndarray] = defaultdict(lambda: np.full((len(_SERIES), BUCKETS), np.nan))
    for run, levels in runs.items():
        for level in levels:
            first = window.bucket(level.start_ms, BUCKETS)
            last = window.bucket(level.end_ms, BUCKETS)
            if last >= 0 and first < BUCKETS:
                covered = peaks[run.node].T[max(first, 0) : last + 1]
                np.fmax(covered, level[2:], out=covered)
    waiting = _SERIES.index("waiting")
    busiest = sorted(peaks, key=lambda name: (-np.nan_to_num(peaks[name][waiting]).max(), name))
    charts = [{"node": name} | _series(peaks[name]) for name in sorted(busiest[:MOST_NODES])]
    return {"nodes": len(peaks), "charts": charts}


def _series(peaks: np.ndarray) -> dict[str, Any]:
    values = np.where(np.isnan(peaks), np.array(None), peaks.round(3))
    return dict(zip(_SERIES, values.tolist(), strict=True))


def _near(
    connection: sa.Connection, window: Window, here: sa.ColumnElement[bool]
) -> sa.ColumnElement[bool]:
    """The window's segments, and each run's last one before it and first one after it."""
    opened_at = segments.c.opened_at
    edges: list[datetime] = []
    for nearest, since, until in (
        (sa.func.max, window.start - _LONGEST_STEP, window.start),
        (sa.func.min, window.end, window.end + _LONGEST_STEP),
    ):
        query = sa.select(nearest(opened_at)).where(here, opened_at.between(since, until))
        # As a sum it is no use to an index, so the narrow one on the time is taken.
        edges += connection.scalars(query.group_by(segments.c.epoch + ""))
    inside = opened_at.between(window.start, window.end) | opened_at.in_(edges)
    times = [window.start, window.end, *edges]
    return here & opened_at.between(min(times), max(times)) & inside


def _by_step(connection: sa.Connection, near: sa.ColumnElement[bool]) -> _Levels:
    runs: _Levels = defaultdict(list)
    for segment in sorted(_decoded(connection, near), key=lambda each: each.header.sequence):
        runs[_Run(segment.header.node, segment.header.epoch)] += _steps(segment)
    return {
        run: [level._replace(end_ms=after.start_ms) for level, after in pairwise(levels)]
        + levels[-1:]
        for run, levels in runs.items()
    }


def _decoded(connection: sa.Connection, wanted: sa.ColumnElement[bool]) -> Iterator[Segment]:
    for payload in connection.scalars(sa.select(PAYLOAD).where(wanted)):
        with suppress(MalformedError, NewerFormatError):  # `audit verify` reports these
            yield Segment.from_payload(payload)


def _steps(segment: Segment) -> Iterator[_Level]:
    zero_ms = to_ms(utc(segment.header, 0))
    last_kv = 0.0
    last_ns = segment.header.opened_ns
    for entry in segment.entries:
        at_ns = entry_ns(entry)
        held = entry.load
        if at_ns and held.kv_blocks:
            if not entry.HasField("step"):  # an arrival is dated from before it was tokenized
                at_ns = max(at_ns, last_ns)
            last_ns = at_ns
            at_ms = zero_ms + at_ns / 1e6
            kv = held.used_blocks / held.kv_blocks
            # The load is noted after a step, but those that it admitted ran from its start.
            if entry.HasField("step"):
                start_ms = zero_ms + entry.step.started_ns / 1e6
                done = sum(end.outcome in ("stop", "length") for end in entry.ends)
                kv_then = max(kv, last_kv) if done else kv
                yield _Level(
                    start_ms,
                    start_ms,
                    kv=kv_then,
                    running=held.running + done,
                    waiting=held.waiting,
                    gap=False,
                )
            yield _Level(
                at_ms,
                at_ms,
                kv=kv,
                running=held.running,
                waiting=held.waiting,
                gap=entry.lost_before > 0,
            )
            last_kv = kv


def _by_segment(connection: sa.Connection, near: sa.ColumnElement[bool], window: Window) -> _Levels:
    cell = segments.c
    peak = sa.func.max
    is_long = window.end - window.start >= _LONG_WINDOW
    kv_fraction = sa.cast(cell.used_blocks, sa.Double) / sa.func.nullif(cell.kv_blocks, 0)
    query = sa.select(
        cell.node,
        (sa.literal("") if is_long else cell.epoch).label("run"),  # the index has no epoch
        window.bucket_of(cell.opened_at, BUCKETS, connection.dialect),
        sa.func.min(cell.opened_at).label("opened_at"),
        peak(cell.opened_at).label("last_opened_at"),
        peak(cell.closed_at).label("closed_at"),
        peak(kv_fraction).label("kv"),
        peak(cell.running).label("running"),
        peak(cell.waiting).label("waiting"),
        peak(cell.lost_entries).label("lost"),
    ).where(near, *(each.is_not(None) for each in (kv_fraction, *cell["closed_at", *PEAKS])))
    runs: _Levels = defaultdict(list)
    last_opened_at: dict[_Run, datetime] = {}
    pauses: list[_Pause] = []
    for row in connection.execute(query.group_by("bucket", "node", "run").order_by("bucket")):
        run = _Run(row.node, row.run)
        level = _Level(
            start_ms=to_ms(row.opened_at),
            end_ms=to_ms(row.closed_at),
            kv=row.kv,
            running=row.running,
            waiting=row.waiting,
            gap=row.lost > 0,
        )
        if runs[run]:
            pauses.append(_Pause(run, last_opened_at[run], runs[run][-1].end_ms, level.start_ms))
        runs[run].append(level)
        last_opened_at[run] = row.last_opened_at
    for run, level in _during(connection, pauses, window):
        runs[run].append(level)
    return runs


def _during(
    connection: sa.Connection, pauses: list[_Pause], window: Window
) -> Iterator[tuple[_Run, _Level]]:
    """Was the node idle, or in a long step? The last load before the pause tells."""

    def shows(pause: _Pause) -> bool:
        return window.bucket(pause.end_ms, BUCKETS) > window.bucket(pause.start_ms, BUCKETS) + 1

    shortest = sorted(filter(shows, pauses), key=lambda pause: pause.end_ms - pause.start_ms)
    after = {(pause.run.node, pause.after): pause for pause in shortest[:_MOST_PAUSES]}
    for segment in _decoded(connection, segments.c.opened_at.in_([at for _, at in after])):
        header = segment.header
        if pause := after.get((header.node, utc(header, header.opened_ns))):
            ending = replace(segment, entries=segment.entries[-2:])  # the last may be a seal
            for level in list(_steps(ending))[-1:]:
                died = timedelta(milliseconds=pause.end_ms - pause.start_ms) > _LONGEST_STEP
                if not (died and level.running):
                    yield pause.run, level._replace(start_ms=pause.start_ms, end_ms=pause.end_ms)
