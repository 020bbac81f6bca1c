"""Committing segments. Each is stored once, in one transaction with the rows it stands for."""

from contextlib import suppress
from functools import cache
from operator import itemgetter

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from kvplane.common.errors import MalformedError
from kvplane.contract.record.segment import Segment
from kvplane.controlplane.audit.store import epochs
from kvplane.controlplane.audit.store.database import Database, RowError
from kvplane.controlplane.audit.store.projection import Projection, Row, checksum
from kvplane.controlplane.audit.store.tables import (
    ATTEMPTS,
    PROJECTED,
    UNFINISHED,
    earlier_attempts,
    requests,
    segments,
)

_BAD_VALUES = (sa.exc.IntegrityError, sa.exc.DataError, OverflowError)
# An entry of a PostgreSQL index holds 2,704 bytes, and an escaped character takes up to 10.
_LONGEST_KEY = 256
_INDEXED = {column.name for table in PROJECTED for column in table.primary_key}
_INDEXED |= {"alias", "trace_id"}
_MOST_IDS = 1000  # in one statement
_THE_REQUEST = requests.c.id == sa.bindparam("key")
_DISPLACE = sa.insert(earlier_attempts).from_select(
    requests.c.keys(), sa.select(requests).where(_THE_REQUEST)
)
_REPLACE = sa.update(requests).where(_THE_REQUEST)
_STORED_HASH = sa.select(segments.c.hash).where(
    *(column == sa.bindparam(column.name) for column in segments.primary_key)
)


def store(database: Database, payload: bytes) -> bool:
    """Commit a segment. Return False if the database had it already."""
    projection = Projection(Segment.from_payload(payload), payload)
    with suppress(RowError, *_BAD_VALUES):
        return _commit(database, projection)
    # One odd cell must not cost the segment's other rows.
    projection.segment = fitted(projection.segment)
    projection.rows = {table: [*map(fitted, rows)] for table, rows in projection.rows.items()}
    try:
        return _commit(database, projection)
    except _BAD_VALUES as error:
        cause = str(getattr(error, "orig", error)).partition("\n")[0]
        raise MalformedError(f"the segment's rows cannot be stored: {cause}") from None


def fitted(row: Row) -> Row:
    """The row with no cell that a database could refuse. Most rows come back as they are."""
    cells = {name: _fitted(cell, indexed=name in _INDEXED) for name, cell in row.items()}
    return row if cells == row else cells | {"checksum": checksum(cells)}


def _fitted(cell: object, indexed: bool) -> object:
    if isinstance(cell, str):
        text = cell.replace("\0", "\N{REPLACEMENT CHARACTER}")
        return text[:_LONGEST_KEY] if indexed else text
    return max(-(2**63), min(cell, 2**63 - 1)) if type(cell) is int else cell


def _commit(database: Database, projection: Projection) -> bool:
    row = projection.segment
    key = {column.name: row[column.name] for column in segments.primary_key}
    with database.transaction(writes=True) as connection:
        epoch = epochs.enrol(connection, projection.epoch, row["previous_hash"])
        if row["sequence"] < epoch["pruned"]:
            return False
        stored = connection.scalar(_STORED_HASH, key)
        if stored is not None:
            if stored != row["hash"]:
                raise MalformedError(f"another segment is stored under {key}")
            return False
        epochs.extend_back(connection, epoch, row)
        connection.execute(sa.insert(segments), row)
        for table, rows in projection.rows.items():
            if table is requests:
                _store_attempts(connection, rows)
            else:
                _insert(connection, table, rows)
    return True


def _store_attempts(connection: sa.Connection, rows: list[Row]) -> None:
    """`requests` gets each request's last attempt, in whatever order the segments come."""
    # By id, since two nodes' segments may share requests, and must lock them in one order.
    rows = sorted(rows, key=itemgetter("id", "attempt"))
    last = {row["id"]: row for row in rows}
    earlier = [row for row in rows if row is not last[row["id"]]]
    if _insert(connection, requests, [*last.values()]) < len(last):
        # The insert has locked even the rows that it left alone.
        stored = _stored_attempts(connection, [*last])
        earlier += [row for name, row in last.items() if row["attempt"] < stored[name]]
        later = [row for name, row in last.items() if row["attempt"] > stored[name]]
        if later:
            keys = [{"key": row["id"]} for row in later]
            connection.execute(_DISPLACE, keys)
            connection.execute(_REPLACE, [row | key for row, key in zip(later, keys, strict=True)])
    _insert(connection, earlier_attempts, earlier)


def _stored_attempts(connection: sa.Connection, ids: list[str]) -> dict[str, int]:
    found: dict[str, int] = {}
    for start in range(0, len(ids), _MOST_IDS):
        some = requests.c.id.in_(ids[start : start + _MOST_IDS])
        rows = connection.execute(sa.select(requests.c.id, requests.c.attempt).where(some))
        found |= {row.id: row.attempt for row in rows}
    return found


def _insert(connection: sa.Connection, table: sa.Table, rows: list[Row]) -> int:
    """Return how many of the rows the table has taken."""
    if not rows:
        return 0
    is_sqlite = connection.dialect.name == "sqlite"
    given = rows if is_sqlite else {"rows": msgspec.json.encode(rows).decode()}
    return connection.execute(_statement(table, is_sqlite), given).rowcount


@cache
def _statement(table: sa.Table, is_sqlite: bool) -> sa.Insert:
    insert = sqlite.insert(table) if is_sqlite else postgresql.insert(table)
    if not is_sqlite:
        # As one JSON array, since the driver's work on each row would be most of a commit's cost.
        source = sa.text(f"json_populate_recordset(NULL::{table.name}, CAST(:rows AS json))")
        names = table.c.keys()
        insert = insert.from_select(names, sa.select(*map(sa.column, names)).select_from(source))
    if table not in ATTEMPTS:
        return insert
    # Segments may come in any order, so an arrival must not overwrite an end.
    return insert.on_conflict_do_update(
        index_elements=list(table.primary_key),
        set_={column.name: insert.excluded[column.name] for column in table.c},
        where=(table.c.outcome == UNFINISHED) & (table.c.attempt == insert.excluded.attempt),
    ).execution_options(preserve_rowcount=True)
