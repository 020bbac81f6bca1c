"""Committing segments. Each is stored once, in one transaction with the rows it stands for."""

from contextlib import suppress
from functools import cache

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from kvplane.common.errors import MalformedError
from kvplane.contract.record.segment import Segment
from kvplane.controlplane.audit.store import epochs
from kvplane.controlplane.audit.store.database import Database, RowError
from kvplane.controlplane.audit.store.projection import Projection, Row, checksum
from kvplane.controlplane.audit.store.tables import PROJECTED, UNFINISHED, requests, segments

_BAD_VALUES = (sa.exc.IntegrityError, sa.exc.DataError, OverflowError)
# An entry of a PostgreSQL index holds 2,704 bytes, and an escaped character takes up to 10.
_LONGEST_KEY = 256
_INDEXED = {
    column.name for table in PROJECTED for column in table.c if column.index or column.primary_key
}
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
            if rows:
                given = rows if database.is_sqlite else {"rows": _as_json(rows)}
                connection.execute(_insert(table, database.is_sqlite), given)
    return True


def _as_json(rows: object) -> str:
    return msgspec.json.encode(rows).decode()


@cache
def _insert(table: sa.Table, is_sqlite: bool) -> sa.Insert:
    insert = sqlite.insert(table) if is_sqlite else postgresql.insert(table)
    if not is_sqlite:
        # As one JSON array, since the driver's work on each row would be most of a commit's cost.
        source = sa.text(f"json_populate_recordset(NULL::{table.name}, CAST(:rows AS json))")
        names = table.c.keys()
        insert = insert.from_select(names, sa.select(*map(sa.column, names)).select_from(source))
    if table is not requests:
        return insert
    # Segments may come in any order, so an arrival must not overwrite an end.
    return insert.on_conflict_do_update(
        index_elements=[requests.c.id],
        set_={column.name: insert.excluded[column.name] for column in requests.c},
        where=requests.c.outcome == UNFINISHED,
    )
