"""Deletes what is older than a `Retention` allows.

An epoch loses only the start of its chain, and its row keeps what `verify` needs.
Each batch is one transaction under the epoch's lock, so any number of replicas may prune at once.
"""

import logging
import threading
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import takewhile

import sqlalchemy as sa

from kvplane.common.errors import UserError
from kvplane.controlplane.audit.store import epochs as epoch_rows
from kvplane.controlplane.audit.store.backfill import backfill
from kvplane.controlplane.audit.store.cells import DamagedError
from kvplane.controlplane.audit.store.database import Database
from kvplane.controlplane.audit.store.projection import Row
from kvplane.controlplane.audit.store.retention import Retention
from kvplane.controlplane.audit.store.tables import (
    UNFINISHED,
    deliveries,
    epochs,
    events,
    requests,
    segments,
)

log = logging.getLogger(__name__)

# SQLite has one writer at a time, so a batch must not keep a node's segment waiting for long.
_SEGMENTS_PER_BATCH = 200
_REQUESTS_PER_BATCH = 2000
_SHORTEST_PAUSE = timedelta(seconds=1)
_LONGEST_PAUSE = timedelta(minutes=1)
_MOST_ROWS = 2**55  # a batch of such counts still adds up within 64 bits
_NEVER = datetime(1900, 1, 1, tzinfo=UTC)


def prune(database: Database, retention: Retention, oldest_format: int = 1) -> Counter[str]:
    """Return the number of rows that each table has lost."""
    now = datetime.now(UTC)
    segments_before = _NEVER if retention.segments is None else now - retention.segments
    requests_before = _NEVER if retention.requests is None else now - retention.requests
    has_rows = (epochs.c.kept_rows != 0) | sa.exists().where(requests.c.epoch == epochs.c.epoch)
    due = ((epochs.c.started_at < segments_before) & (epochs.c.pruned < epochs.c.segments)) | (
        (epochs.c.started_at < requests_before) & has_rows
    )
    with database.transaction() as connection:
        query = sa.select(epochs.c.epoch).where(due, epochs.c.format >= oldest_format)
        names = connection.scalars(query).all()
    removed = Counter[str]()
    for name in names:
        for batch, before in ((_drop_segments, segments_before), (_drop_rows, requests_before)):
            while before != _NEVER:
                with database.transaction(writes=True) as connection:
                    epoch = epoch_rows.lock(connection, name)
                    dropped = batch(connection, epoch, before) if epoch else {}
                if not any(dropped.values()):
                    break
                removed.update(dropped)
    return removed


def tidy(database: Database, retention: Retention) -> None:
    database.require_current()
    with database.transaction(writes=True) as connection:
        backfill(connection)
    # The release that wrote format 1 promised to delete nothing.
    prune(database, retention, oldest_format=2)


def keep_pruning(database: Database, retention: Retention) -> None:
    """Prune in the background, for as long as the process lives."""
    ages = [age / 4 for age in (retention.segments, retention.requests) if age is not None]
    pause_s = max(_SHORTEST_PAUSE, min([_LONGEST_PAUSE, *ages])).total_seconds()

    def run() -> None:
        while True:
            time.sleep(pause_s)
            try:
                tidy(database, retention)
            except (UserError, sa.exc.SQLAlchemyError) as error:
                log.warning("The audit is not pruned this time: %s", error)

    threading.Thread(target=run, name="retention", daemon=True).start()


def _count(cell: int | None) -> int:
    if cell is None or abs(cell) > _MOST_ROWS:
        raise DamagedError(cell, "a count of rows")
    return cell


def _drop_segments(connection: sa.Connection, epoch: Row, before: datetime) -> dict[str, int]:
    own = (segments.c.node == epoch["node"]) & (segments.c.epoch == epoch["epoch"])
    own &= segments.c.sequence >= epoch["pruned"]
    query = sa.select(*segments.c["sequence", "hash", "closed_at", "final_rows"]).where(own)
    first = connection.execute(query.order_by("sequence").limit(_SEGMENTS_PER_BATCH)).all()
    old = list(takewhile(lambda row: row.closed_at and row.closed_at < before, first))
    if not old:
        return {}
    kept_rows = sum(map(_count, [epoch["kept_rows"], *(row.final_rows for row in old)]))
    connection.execute(sa.delete(segments).where(own, segments.c.sequence <= old[-1].sequence))
    anchor = {"pruned": old[-1].sequence + 1, "pruned_head": old[-1].hash, "kept_rows": kept_rows}
    epoch_rows.update(connection, epoch["epoch"], anchor)
    return {"segments": len(old)}


def _drop_rows(connection: sa.Connection, epoch: Row, before: datetime) -> dict[str, int]:
    """Drop the rows of the first few pruned segments, if none of them tells of a later time."""
    name = epoch["epoch"]
    end = epoch["pruned"]
    last_at = sa.func.coalesce(requests.c.ended_at, requests.c.arrived_at)
    query = sa.select(requests.c.sequence, last_at >= before).filter_by(epoch=name)
    query = query.where(requests.c.sequence < end).order_by("sequence").limit(_REQUESTS_PER_BATCH)
    first = connection.execute(query).all()
    if len(first) == _REQUESTS_PER_BATCH:  # the last segment's rows may not all be here
        end = max(first[-1].sequence, first[0].sequence + 1)
    end = next((sequence for sequence, young in first if young), end)

    def drop(table: sa.Table, condition: sa.ColumnElement[bool]) -> int:
        delete = sa.delete(table).where(table.c.epoch == name, table.c.sequence < end, condition)
        return connection.execute(delete).rowcount

    dropped = {"requests": drop(requests, requests.c.outcome != UNFINISHED)}
    unfinished = drop(requests, sa.true())
    for table in (events, deliveries):  # a request that stays keeps its early events
        dropped[table.name] = drop(table, ~sa.exists().where(requests.c.id == table.c.request_id))
    if final := sum(dropped.values()):
        epoch_rows.update(connection, name, {"kept_rows": _count(epoch["kept_rows"]) - final})
    return dropped | {"requests": dropped["requests"] + unfinished}
