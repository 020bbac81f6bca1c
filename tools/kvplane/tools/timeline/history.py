"""All that the audit holds, in outline: when requests came, and when they met trouble."""

import time
from typing import Any

import sqlalchemy as sa

from kvplane.controlplane.audit.query.outcomes import KNOWN_UNTIL, OUTCOME
from kvplane.controlplane.audit.store.tables import epochs, placements, requests
from kvplane.tools.timeline.filters import Condition
from kvplane.tools.timeline.window import Window, to_ms

BUCKETS = 300

_LATEST_REQUESTS = 32  # about a screen of lanes
_SERVED = ("stop", "length", "aborted", "moved", "unfinished")


def extent(connection: sa.Connection) -> dict[str, Any]:
    """From the first request to the last, and the time now. It reads only indexes and `epochs`."""
    cell = requests.c
    is_router = sa.exists().where(placements.c.epoch == epochs.c.epoch)
    nodes = connection.scalar(sa.select(sa.func.count(epochs.c.node.distinct())).where(~is_router))
    found = {"now": time.time() * 1000, "nodes": nodes, "start": None}
    first = connection.scalar(sa.select(sa.func.min(cell.arrived_at)))
    if first is None:
        return found
    lasts = (
        sa.select(sa.func.max(cell.arrived_at)),
        sa.select(sa.func.max(cell.ended_at)),
        sa.select(sa.func.max(epochs.c.last_at)).where(~epochs.c.sealed),
    )
    end = max(filter(None, map(connection.scalar, lasts)))
    return found | {"start": to_ms(first), "end": to_ms(end)}


def latest(connection: sa.Connection, filters: list[Condition]) -> list[float]:
    """The start and the end of the last few requests that match. Empty if none does."""
    query = sa.select(requests.c.arrived_at, KNOWN_UNTIL).where(*filters)
    query = query.order_by(requests.c.arrived_at.desc()).limit(_LATEST_REQUESTS)
    times = [to_ms(moment) for row in connection.execute(query) for moment in row]
    return [min(times), max(times)] if times else []


def outline(
    connection: sa.Connection, window: Window, filters: list[Condition]
) -> dict[str, list[int]]:
    cell = requests.c
    count = sa.func.count
    troubled = (cell.preemptions > 0) | OUTCOME.not_in(_SERVED)
    bucket = window.bucket_of(cell.arrived_at, BUCKETS, connection.dialect)
    query = sa.select(bucket, count(), count().filter(troubled)).group_by("bucket")
    arrivals = [0] * BUCKETS
    trouble = [0] * BUCKETS
    for place, arrived, hurt in connection.execute(query.where(*filters)):
        if place in range(BUCKETS):  # a damaged time has none
            arrivals[place] = arrived
            trouble[place] = hurt
    return {"arrivals": arrivals, "troubled": trouble}
