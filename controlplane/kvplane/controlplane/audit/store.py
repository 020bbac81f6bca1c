"""Committing segments. Each is stored once, in one transaction with the rows it stands for."""

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from kvplane.contract.errors import MalformedError
from kvplane.contract.segment import Segment
from kvplane.controlplane.audit import projection
from kvplane.controlplane.audit.database import Database
from kvplane.controlplane.audit.tables import UNFINISHED, events, requests, segments


def store(database: Database, payload: bytes) -> bool:
    """Commit a segment. Return False if the database had it already."""
    segment = Segment.from_payload(payload)
    try:
        row = projection.segment_row(segment, payload)
        request_rows, event_rows = projection.request_rows(segment), projection.event_rows(segment)
    except (ValueError, OverflowError) as error:
        raise MalformedError(f"the segment holds an impossible value: {error}") from None

    insert = sqlite.insert if database.is_sqlite else postgresql.insert
    upsert = insert(requests)
    # Segments may come in any order, so an arrival must not overwrite an end.
    upsert = upsert.on_conflict_do_update(
        index_elements=[requests.c.id],
        set_={column.name: upsert.excluded[column.name] for column in requests.c},
        where=requests.c.outcome == UNFINISHED,
    )
    try:
        with database.transaction(writes=True) as connection:
            add = insert(segments).values(row).on_conflict_do_nothing().returning(segments.c.hash)
            if connection.scalar(add) is None:
                _require_same(connection, row)
                return False
            if request_rows:
                connection.execute(upsert, request_rows)
            if event_rows:
                connection.execute(sa.insert(events), event_rows)
    except (sa.exc.IntegrityError, sa.exc.DataError) as error:
        raise MalformedError(f"the segment's rows cannot be stored: {error.orig}") from None
    return True


def _require_same(connection: sa.Connection, row: projection.Row) -> None:
    key = {column.name: row[column.name] for column in segments.primary_key}
    if connection.scalar(sa.select(segments.c.hash).filter_by(**key)) != row["hash"]:
        raise MalformedError(f"another segment is stored under {key}")
