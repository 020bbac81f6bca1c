"""The table `epochs`: each run of a node, with both ends of its chain.

`pruned_head` is the hash that comes before the first segment in this database. It is empty for a
whole chain. If it is set while nothing is pruned, the chain began in another database.
"""

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from kvplane.common.errors import MalformedError
from kvplane.controlplane.audit.store.projection import Row
from kvplane.controlplane.audit.store.tables import epochs, segments

_OF_THE_HEAD = ("last_at", "sealed", "segments", "head")
_THE_EPOCH = epochs.c.epoch == sa.bindparam("name")
_LOCK = sa.select(epochs).where(_THE_EPOCH).with_for_update()
_UPDATE = sa.update(epochs).where(_THE_EPOCH)


def lock(connection: sa.Connection, epoch: str) -> Row | None:
    """The epoch's row. Whoever stores or prunes holds this lock, so replicas take turns."""
    row = connection.execute(_LOCK, {"name": epoch}).mappings().first()
    return dict(row) if row else None


def update(connection: sa.Connection, epoch: str, cells: Row) -> None:
    connection.execute(_UPDATE, {"name": epoch, **cells})


def enrol(connection: sa.Connection, seen: Row, previous_hash: bytes = b"") -> Row:
    """Lock the epoch's row, and bring it up to date with a segment's view of it.

    `previous_hash` is that of a segment that has just come, and may be its epoch's first here.
    """
    known = lock(connection, seen["epoch"])
    if known is None:
        insert = sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert
        is_first = _first_sequence(connection, seen) is None
        start = {"pruned": 0, "pruned_head": previous_hash if is_first else b"", "kept_rows": 0}
        connection.execute(insert(epochs).values(seen | start).on_conflict_do_nothing())
        return enrol(connection, seen)
    if known["node"] != seen["node"]:
        raise MalformedError(f"the epoch {seen['epoch']} belongs to the node {known['node']}")
    news = {name: seen[name] for name in _OF_THE_HEAD if seen["segments"] > known["segments"]}
    if seen["segments"] == 1:
        news |= {name: seen[name] for name in ("started_at", "format")}
    if news:
        update(connection, seen["epoch"], news)
    return known | news


def extend_back(connection: sa.Connection, epoch: Row, segment: Row) -> None:
    """Segments may come in any order, so a new one may come before all that are stored."""
    is_latest = segment["sequence"] + 1 == epoch["segments"]
    if epoch["pruned"] or not epoch["pruned_head"] or is_latest:
        return
    first = _first_sequence(connection, epoch)
    if first is not None and segment["sequence"] < first:
        start = {"pruned_head": segment["previous_hash"], "started_at": segment["opened_at"]}
        update(connection, epoch["epoch"], start)


def _first_sequence(connection: sa.Connection, epoch: Row) -> int | None:
    query = sa.select(sa.func.min(segments.c.sequence))
    own = query.filter_by(node=epoch["node"], epoch=epoch["epoch"])
    first: int | None = connection.scalar(own)
    return first
