"""The table `epochs`: each run of a node, with both ends of its chain."""

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from kvplane.common.errors import MalformedError
from kvplane.controlplane.audit.store.projection import Row
from kvplane.controlplane.audit.store.tables import epochs

_UNPRUNED = {"pruned": 0, "pruned_head": b"", "kept_rows": 0}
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


def enrol(connection: sa.Connection, seen: Row) -> Row:
    """Lock the epoch's row, and bring it up to date with a segment's view of it."""
    known = lock(connection, seen["epoch"])
    if known is None:
        insert = sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert
        connection.execute(insert(epochs).values(seen | _UNPRUNED).on_conflict_do_nothing())
        return enrol(connection, seen)
    if known["node"] != seen["node"]:
        raise MalformedError(f"the epoch {seen['epoch']} belongs to the node {known['node']}")
    news = {name: seen[name] for name in _OF_THE_HEAD if seen["segments"] > known["segments"]}
    if seen["segments"] == 1:
        news["started_at"] = seen["started_at"]
    if news:
        update(connection, seen["epoch"], news)
    return known | news
