"""Committing segments. Each is stored once, in one transaction with the rows it stands for."""

from functools import cache

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from kvplane.common.errors import MalformedError
from kvplane.contract.record.segment import Segment
from kvplane.controlplane.audit.store import epochs
from kvplane.controlplane.audit.store.database import Database
from kvplane.controlplane.audit.store.projection import Projection
from kvplane.controlplane.audit.store.tables import UNFINISHED, requests, segments

_STORED_HASH = sa.select(segments.c.hash).where(
    *(column == sa.bindparam(column.name) for column in segments.primary_key)
)


def store(database: Database, payload: bytes) -> bool:
    """Commit a segment. Return False if the database had it already."""
    projection = Projection(Segment.from_payload(payload), payload)
    row = projection.segment
    key = {column.name: row[column.name] for column in segments.primary_key}
    try:
        with database.transaction(writes=True) as connection:
            if row["sequence"] < epochs.enrol(connection, projection.epoch)["pruned"]:
                return False
            stored = connection.scalar(_STORED_HASH, key)
            if stored is not None:
                if stored != row["hash"]:
                    raise MalformedError(f"another segment is stored under {key}")
                return False
            connection.execute(sa.insert(segments), row)
            for table, rows in projection.rows.items():
                if rows:
                    given = rows if database.is_sqlite else {"rows": _as_json(rows)}
                    connection.execute(_insert(table, database.is_sqlite), given)
    except (sa.exc.IntegrityError, sa.exc.DataError) as error:
        raise MalformedError(f"the segment's rows cannot be stored: {error.orig}") from None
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
