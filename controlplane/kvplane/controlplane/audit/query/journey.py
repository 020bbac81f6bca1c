"""A request's way across nodes: its earlier attempts, and the placement and events of each."""

from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from kvplane.controlplane.audit.query import wording
from kvplane.controlplane.audit.query.outcomes import CELLS
from kvplane.controlplane.audit.query.sql import of_earlier_attempts
from kvplane.controlplane.audit.store.tables import (
    BOOKKEEPING,
    epochs,
    events,
    placements,
    requests,
)

Event = dict[str, Any]

_OF_AN_ATTEMPT = (
    *("attempt", "node", "epoch", "resumed_at", "ended_at", "outcome", "detail"),
    *("earlier_tokens", "output_tokens", "cached_tokens", "preemptions"),
)


def earlier_attempts(connection: sa.Connection, request_id: str) -> list[dict[str, Any]]:
    query = sa.select(*(CELLS[name] for name in _OF_AN_ATTEMPT)).where(requests.c.id == request_id)
    rows = connection.execute(of_earlier_attempts(query.order_by(requests.c.attempt)))
    return [dict(row) for row in rows.mappings()]


def events_of(connection: sa.Connection, request_id: str) -> list[Event]:
    """Each attempt's placement and then its verdicts. Two machines' clocks are not compared."""
    placed = _shown(placements, request_id)
    verdicts = _shown(events, request_id).add_columns(epochs.c.node).order_by(events.c.step)
    verdicts = verdicts.outerjoin_from(events, epochs, epochs.c.epoch == events.c.epoch)
    found = []
    for query, tell in ((placed, wording.placement), (verdicts, wording.event)):
        for row in connection.execute(query).mappings():
            event = {name: cell for name, cell in row.items() if cell is not None}
            found.append(event | {"text": tell(event)})
    return sorted(found, key=itemgetter("attempt"))


def _shown(table: sa.Table, request_id: str) -> sa.Select[*tuple[Any, ...]]:
    hidden = (*BOOKKEEPING, "request_id", "epoch")
    cells = (column for column in table.c if column.name not in hidden)
    return sa.select(*cells).where(table.c.request_id == request_id)
