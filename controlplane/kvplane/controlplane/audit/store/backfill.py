"""Fills in what revision 0002 adds to the rows of revision 0001, from their segments.

A scheduler that knows only revision 0001 also writes such rows, during a rolling upgrade.
No older cell is written, so whatever `verify` would have found before, it still finds.
"""

import sqlalchemy as sa

from kvplane.common.errors import MalformedError
from kvplane.contract.record.segment import NewerFormatError, Segment
from kvplane.controlplane.audit.store import epochs
from kvplane.controlplane.audit.store.projection import Projection, Row
from kvplane.controlplane.audit.store.tables import PAYLOAD, events, requests, segments

_NEW_CELLS = {
    segments: ("closed_at", "final_rows", "checksum"),
    requests: ("asked_priority", "ttft_ns", "latency_ns", "sequence", "checksum"),
    events: ("epoch", "sequence", "checksum"),
}


def backfill(connection: sa.Connection) -> None:
    keys = sa.select(*segments.primary_key).where(segments.c.checksum.is_(None))
    for key in connection.execute(keys.order_by(*segments.primary_key)).mappings().all():
        payload = connection.execute(sa.select(PAYLOAD).filter_by(**key)).scalar_one()
        try:
            projection = Projection(Segment.from_payload(payload), payload)
        except (MalformedError, NewerFormatError):
            continue  # `verify` will name it
        epochs.enrol(connection, projection.epoch)
        _fill(connection, segments, [projection.segment])
        for table in (requests, events):
            _fill(connection, table, projection.rows[table])


def _fill(connection: sa.Connection, table: sa.Table, rows: list[Row]) -> None:
    # By its outcome, a request's arrival is kept from overwriting the cells of its end.
    columns = requests.c["id", "attempt", "outcome"] if table is requests else table.primary_key
    key = {f"key_{column.name}": column for column in columns}
    update = sa.update(table).where(*(column == sa.bindparam(name) for name, column in key.items()))
    cells = [
        {name: row[column.name] for name, column in key.items()}
        | {name: row[name] for name in _NEW_CELLS[table]}
        for row in rows
    ]
    if cells:
        connection.execute(update, cells)
