"""A request's way across nodes: its earlier attempts, and the events of each."""

from typing import Any

import sqlalchemy as sa

from kvplane.controlplane.audit.query import wording
from kvplane.controlplane.audit.query.outcomes import CELLS
from kvplane.controlplane.audit.query.sql import of_earlier_attempts
from kvplane.controlplane.audit.store.tables import BOOKKEEPING, epochs, events, requests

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
    """Without their empty cells. They go by attempt, since two nodes' clocks may differ."""
    shown = [c for c in events.c if c.name not in (*BOOKKEEPING, "request_id", "epoch")]
    query = sa.select(*shown, epochs.c.node).where(events.c.request_id == request_id)
    query = query.outerjoin_from(events, epochs, epochs.c.epoch == events.c.epoch)
    rows = connection.execute(query.order_by(events.c.attempt, events.c.step)).mappings()
    found = [{name: value for name, value in row.items() if value is not None} for row in rows]
    return [event | {"text": wording.event(event)} for event in found]
