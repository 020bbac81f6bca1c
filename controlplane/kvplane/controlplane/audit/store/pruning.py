"""Deletes what is older than a `Retention` allows.

An epoch loses only the start of its chain, and its row keeps what `verify` needs.
Each batch is one transaction under the epoch's lock, so any number of replicas may prune at once.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import takewhile
from typing import Any, NamedTuple

import sqlalchemy as sa

from kvplane.contract.clock import CLOCK_TOLERANCE
from kvplane.controlplane.audit.store import epochs as epoch_rows
from kvplane.controlplane.audit.store.backfill import backfill
from kvplane.controlplane.audit.store.cells import DamagedError
from kvplane.controlplane.audit.store.clock import present
from kvplane.controlplane.audit.store.database import Database, RowError
from kvplane.controlplane.audit.store.projection import Row
from kvplane.controlplane.audit.store.retention import Retention
from kvplane.controlplane.audit.store.tables import (
    ATTEMPTS,
    UNFINISHED,
    deliveries,
    earlier_attempts,
    epochs,
    events,
    placements,
    requests,
    segments,
)

# SQLite has one writer at a time, so a batch must not keep a node's segment waiting for long.
_SEGMENTS_PER_BATCH = 200
_REQUESTS_PER_BATCH = 2000
_MOST_ROWS = 2**55  # a batch of such counts still adds up within 64 bits
_DATES: dict[sa.Table, sa.ColumnElement[datetime]] = {
    table: sa.func.coalesce(*table.c["ended_at", "resumed_at", "arrived_at"]) for table in ATTEMPTS
}
_DATES[placements] = placements.c.at


class _Cutoff(NamedTuple):
    now: datetime
    age: timedelta

    @property
    def before(self) -> datetime:
        return self.now - self.age

    @property
    def horizon(self) -> datetime:
        """A later time comes from a wrong clock."""
        return self.now + CLOCK_TOLERANCE


_Batch = Callable[[sa.Connection, Row, _Cutoff], dict[str, int]]


def prune(database: Database, retention: Retention) -> Counter[str]:
    """Return the number of rows that each table has lost."""
    with database.transaction() as connection:
        now = present(connection)
    return sum(_batches(database, retention, now, oldest_format=1), Counter())


def tidy(
    database: Database,
    retention: Retention,
    clock: Callable[[sa.Connection], datetime] = present,
    on_batch: Callable[[Counter[str]], object] = lambda _: None,
) -> None:
    """What a scheduler does by itself."""
    database.require_current()
    with database.transaction(writes=True) as connection:
        backfill(connection)
        now = clock(connection)
    # The release that wrote format 1 promised to delete nothing.
    for removed in _batches(database, retention, now, oldest_format=2):
        on_batch(removed)


def _batches(
    database: Database, retention: Retention, now: datetime, oldest_format: int
) -> Iterator[Counter[str]]:
    """Damage is raised last, so that one epoch does not keep the others from being pruned."""
    has_segments = epochs.c.pruned < epochs.c.segments
    has_attempts = (sa.exists().where(table.c.epoch == epochs.c.epoch) for table in ATTEMPTS)
    has_rows = sa.or_(epochs.c.kept_rows != 0, *has_attempts)
    damage: Exception | None = None
    for batch, age, has_some in (
        (_drop_segments, retention.segments, has_segments),
        (_drop_rows, retention.requests, has_rows),
    ):
        if age is None:
            continue
        cutoff = _Cutoff(now, age)
        due = has_some & ~epochs.c.started_at.between(cutoff.before, cutoff.horizon)
        with database.transaction() as connection:
            query = sa.select(epochs.c.epoch).where(due, epochs.c.format >= oldest_format)
            names = connection.scalars(query).all()
        for name in names:
            try:
                yield from _of_epoch(database, name, batch, cutoff)
            except (DamagedError, RowError) as error:
                damage = error
    if damage:
        raise damage


def _of_epoch(
    database: Database, name: str, batch: _Batch, cutoff: _Cutoff
) -> Iterator[Counter[str]]:
    while True:
        with database.transaction(writes=True) as connection:
            epoch = epoch_rows.lock(connection, name)
            dropped = batch(connection, epoch, cutoff) if epoch else {}
        if not any(dropped.values()):
            return
        yield Counter(dropped)


def _first_young(
    connection: sa.Connection,
    epoch: Row,
    cutoff: _Cutoff,
    dated: sa.Select[Any, Any],
    first: Sequence[sa.Row[*tuple[Any, ...]]],
) -> int | None:
    """The sequence of the first of these rows that must stay.

    `dated` selects the sequence and the time of the epoch's rows, in order. A row from the future
    is no younger than the next row that is not, nor than the end of its epoch.
    """
    sequences, times = dated.selected_columns
    witness: sa.Row[Any, Any] | None = None
    exhausted = False
    for sequence, at, *_ in first:
        if at and at > cutoff.horizon:
            if not exhausted and (witness is None or witness[0] <= sequence):
                later = dated.where(sequences > sequence, times <= cutoff.horizon)
                witness = connection.execute(later.limit(1)).first()
                exhausted = witness is None
            at = witness[1] if witness else _by_the_end(epoch["last_at"], at, cutoff.now)
        if at is None or at > cutoff.before:
            return int(sequence)
    return None


def _by_the_end(last_at: datetime, at: datetime, now: datetime) -> datetime:
    """If the epoch's clock stayed ahead, it is ahead by at least as much as its last time."""
    ahead = max(last_at - now, timedelta())
    return min(at, last_at) - ahead


def _count(cell: int | None) -> int:
    if cell is None or abs(cell) > _MOST_ROWS:
        raise DamagedError(cell, "a count of rows")
    return cell


def _drop_segments(connection: sa.Connection, epoch: Row, cutoff: _Cutoff) -> dict[str, int]:
    own = (segments.c.node == epoch["node"]) & (segments.c.epoch == epoch["epoch"])
    own &= segments.c.sequence >= epoch["pruned"]
    dated = sa.select(segments.c.sequence, segments.c.closed_at).where(own).order_by("sequence")
    query = dated.add_columns(segments.c.hash, segments.c.final_rows)
    first = connection.execute(query.limit(_SEGMENTS_PER_BATCH)).all()
    young = _first_young(connection, epoch, cutoff, dated, first)
    old = list(takewhile(lambda row: row.sequence != young, first))
    if not old:
        return {}
    kept_rows = sum(map(_count, [epoch["kept_rows"], *(row.final_rows for row in old)]))
    connection.execute(sa.delete(segments).where(own, segments.c.sequence <= old[-1].sequence))
    anchor = {"pruned": old[-1].sequence + 1, "pruned_head": old[-1].hash, "kept_rows": kept_rows}
    epoch_rows.update(connection, epoch["epoch"], anchor)
    return {"segments": len(old)}


def _drop_rows(connection: sa.Connection, epoch: Row, cutoff: _Cutoff) -> dict[str, int]:
    """Drop the rows of the first few pruned segments, if none of them tells of a later time."""
    name = epoch["epoch"]
    end = min(_end_of_the_old(connection, epoch, cutoff, *dated) for dated in _DATES.items())

    def drop(table: sa.Table, *conditions: sa.ColumnElement[bool]) -> int:
        delete = sa.delete(table).where(table.c.epoch == name, table.c.sequence < end, *conditions)
        return connection.execute(delete).rowcount

    final = Counter[str]()
    unfinished = Counter[str]()
    # A request goes after its earlier attempts, which `verify` would else take for hidden requests.
    has_no_earlier = ~sa.exists().where(earlier_attempts.c.id == requests.c.id)
    for table, is_free in ((earlier_attempts, sa.true()), (requests, has_no_earlier)):
        final[table.name] = drop(table, is_free, table.c.outcome != UNFINISHED)
        unfinished[table.name] = drop(table, is_free)
    # An attempt that stays keeps its early events.
    attempt_stays = (
        sa.exists().where(table.c.id == events.c.request_id, table.c.attempt == events.c.attempt)
        for table in ATTEMPTS
    )
    final["events"] = drop(events, ~sa.or_(*attempt_stays))
    request_stays = sa.exists().where(requests.c.id == deliveries.c.request_id)
    final["deliveries"] = drop(deliveries, ~request_stays)
    final["placements"] = drop(placements)
    if final.total():
        kept_rows = _count(epoch["kept_rows"]) - final.total()
        epoch_rows.update(connection, name, {"kept_rows": kept_rows})
    return {table: rows + unfinished[table] for table, rows in final.items()}


def _end_of_the_old(
    connection: sa.Connection,
    epoch: Row,
    cutoff: _Cutoff,
    table: sa.Table,
    date: sa.ColumnElement[datetime],
) -> int:
    """The sequence before which a batch of the table's rows may go."""
    end: int = epoch["pruned"]
    dated = sa.select(table.c.sequence, date).filter_by(epoch=epoch["epoch"]).order_by("sequence")
    first = connection.execute(dated.where(table.c.sequence < end).limit(_REQUESTS_PER_BATCH)).all()
    if len(first) == _REQUESTS_PER_BATCH:  # the last segment's rows may not all be here
        end = max(first[-1].sequence, first[0].sequence + 1)
    young = _first_young(connection, epoch, cutoff, dated, first)
    return end if young is None else young
