"""KV use and queue depth over a window, as the peak in each of its buckets."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from kvplane.common.errors import MalformedError
from kvplane.contract.record.segment import NewerFormatError, Segment
from kvplane.controlplane.audit.store.projection import entry_ns, utc
from kvplane.controlplane.audit.store.tables import PAYLOAD, PEAKS, segments
from kvplane.tools.timeline.window import Window, on_node, to_ms

BUCKETS = 600

# Up to this many segments are read step by step. A segment's row has only its peaks.
_MOST_DECODED = 60
# A segment that opened this long before the window, or as long after, may tell of it.
_MARGIN = timedelta(seconds=5)
# A segment opens only when a step has ended, so a busy node's segments lie a step apart.
_LONGEST_STEP_MS = 2000


class _Level(NamedTuple):
    start_ms: float
    end_ms: float
    kv: float
    running: int
    waiting: int
    gap: bool


def load(connection: sa.Connection, window: Window) -> dict[str, list[float]]:
    near = on_node(segments, window.node) & segments.c.opened_at.between(
        window.start - _MARGIN, window.end + _MARGIN
    )
    some = connection.scalars(sa.select(segments.c.opened_at).where(near).limit(_MOST_DECODED + 1))
    few = len(some.all()) <= _MOST_DECODED
    peaks = np.zeros((BUCKETS, len(_Level._fields) - 2))
    for level in _by_step(connection, near) if few else _by_segment(connection, near, window):
        first = window.bucket(level.start_ms, BUCKETS)
        last = window.bucket(level.end_ms, BUCKETS)
        covered = peaks[max(first, 0) : max(last + 1, 0)]
        np.maximum(covered, level[2:], out=covered)
    return dict(zip(_Level._fields[2:], peaks.T.round(3).tolist(), strict=True))


def _by_step(connection: sa.Connection, near: sa.ColumnElement[bool]) -> Iterator[_Level]:
    query = sa.select(PAYLOAD).where(near).order_by(segments.c.epoch, segments.c.sequence)
    by_epoch: dict[str, list[_Level]] = {}
    for payload in connection.scalars(query):
        with suppress(MalformedError, NewerFormatError):  # `audit verify` reports these
            segment = Segment.from_payload(payload)
            by_epoch.setdefault(segment.header.epoch, []).extend(_steps(segment))
    for levels in by_epoch.values():
        yield from (level._replace(end_ms=after.start_ms) for level, after in pairwise(levels))
        yield from levels[-1:]


def _steps(segment: Segment) -> Iterator[_Level]:
    zero_ms = to_ms(utc(segment.header, 0))
    last_kv = 0.0
    for entry in segment.entries:
        at_ns = entry_ns(entry)
        held = entry.load
        if at_ns and held.kv_blocks:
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


def _by_segment(
    connection: sa.Connection, near: sa.ColumnElement[bool], window: Window
) -> Iterator[_Level]:
    cell = segments.c
    peak = sa.func.max
    bucket = window.bucket_of(cell.opened_at, BUCKETS, connection.dialect)
    kv_fraction = sa.cast(cell.used_blocks, sa.Double) / sa.func.nullif(cell.kv_blocks, 0)
    query = sa.select(
        bucket,
        sa.func.min(cell.opened_at),
        peak(cell.closed_at),
        peak(kv_fraction),
        peak(cell.running),
        peak(cell.waiting),
        peak(cell.lost_entries),
    ).where(near, *(each.is_not(None) for each in (kv_fraction, *cell["closed_at", *PEAKS])))
    levels = [
        _Level(to_ms(opened), to_ms(closed), kv=kv, running=running, waiting=waiting, gap=lost > 0)
        for _, opened, closed, kv, running, waiting, lost in connection.execute(
            query.group_by("bucket").order_by("bucket")
        )
    ]
    for level, after in pairwise(levels):
        busy = 0 < after.start_ms - level.end_ms < _LONGEST_STEP_MS
        yield level._replace(end_ms=after.start_ms) if busy else level
    yield from levels[-1:]
