"""A request's way across nodes: its earlier attempts, and the placement and events of each."""

from collections.abc import Collection, Mapping
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from kvplane.contract.plan import Reason
from kvplane.controlplane.audit.query import wording
from kvplane.controlplane.audit.query.counts import read_counts
from kvplane.controlplane.audit.query.outcomes import CELLS
from kvplane.controlplane.audit.query.sql import of_earlier_attempts
from kvplane.controlplane.audit.store import tables
from kvplane.controlplane.audit.store.tables import (
    BOOKKEEPING,
    epochs,
    events,
    placements,
    requests,
)

Event = dict[str, Any]

# As a scheduler stores a reason that is newer than itself.
_NUMBERED = {f"code_{reason.value}": reason.name.lower() for reason in Reason}
_OF_AN_ATTEMPT = (
    *("attempt", "node", "epoch", "resumed_at", "ended_at", "outcome", "detail"),
    *("earlier_tokens", "output_tokens", "cached_tokens", "preemptions"),
)


def earlier_attempts(connection: sa.Connection, request_id: str) -> list[dict[str, Any]]:
    query = sa.select(*(CELLS[name] for name in (*_OF_AN_ATTEMPT, "id", "sequence")))
    query = query.where(requests.c.id == request_id).order_by(requests.c.attempt)
    heard = connection.execute(of_earlier_attempts(query)).mappings().all()
    unheard = connection.execute(unheard_attempts([request_id])).mappings()
    rows: list[Mapping[Any, Any]] = [*heard, *({**dict.fromkeys(CELLS), **row} for row in unheard)]
    rows.sort(key=itemgetter("attempt"))
    return [
        {name: row[name] for name in _OF_AN_ATTEMPT} | counts
        for row, counts in zip(rows, read_counts(connection, rows), strict=True)
    ]


def unheard_attempts(ids: Collection[str]) -> sa.Select[*tuple[Any, ...]]:
    """Earlier attempts that only their router tells of, since their node has shipped nothing."""
    cell = placements.c
    earlier = tables.earlier_attempts.c
    is_heard = sa.exists().where(earlier.id == cell.request_id, earlier.attempt == cell.attempt)
    has_later = sa.exists().where(
        requests.c.id == cell.request_id, requests.c.attempt > cell.attempt
    )
    query = sa.select(cell.request_id.label("id"), *cell["attempt", "node", "at", "verdict"])
    return query.where(cell.request_id.in_(ids), has_later, ~is_heard)


def events_of(connection: sa.Connection, request_id: str) -> list[Event]:
    """Each attempt's placement and then its verdicts. Two machines' clocks are not compared."""
    placed = _shown(placements, request_id)
    verdicts = _shown(events, request_id).add_columns(epochs.c.node).order_by(events.c.step)
    verdicts = verdicts.outerjoin_from(events, epochs, epochs.c.epoch == events.c.epoch)
    found = []
    for query, tell in ((placed, wording.placement), (verdicts, wording.event)):
        for row in connection.execute(query).mappings():
            event = {name: cell for name, cell in row.items() if cell is not None}
            if event.get("reason") in _NUMBERED:
                event["reason"] = _NUMBERED[event["reason"]]
            found.append(event | {"text": tell(event)})
    return sorted(found, key=itemgetter("attempt"))


def _shown(table: sa.Table, request_id: str) -> sa.Select[*tuple[Any, ...]]:
    hidden = (*BOOKKEEPING, "request_id", "epoch")
    cells = (column for column in table.c if column.name not in hidden)
    return sa.select(*cells).where(table.c.request_id == request_id)
