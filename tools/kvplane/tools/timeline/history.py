"""All that the audit holds, in outline: when requests came, and when they met trouble."""

from typing import Any

import sqlalchemy as sa

from kvplane.controlplane.audit.store.tables import epochs, requests
from kvplane.tools.timeline.window import Window, on_node, to_ms

BUCKETS = 300

_LATEST_REQUESTS = 32  # about a screen of lanes
_SERVED = ("stop", "length", "aborted", "unfinished")


def extent(connection: sa.Connection, node: str) -> dict[str, Any]:
    """From the first request to the last, and from when the latest few. It reads only indexes."""
    nodes = connection.scalars(sa.select(epochs.c.node).distinct().order_by(epochs.c.node)).all()
    cell = requests.c
    here = on_node(requests, node)
    newest_first = sa.select(cell.arrived_at).where(here).order_by(cell.arrived_at.desc())
    latest = connection.scalars(newest_first.limit(_LATEST_REQUESTS)).all()
    if not latest:
        return {"nodes": nodes, "start": None}
    first = connection.scalar(sa.select(sa.func.min(cell.arrived_at)).where(here))
    ended = connection.scalar(sa.select(sa.func.max(cell.ended_at)).where(here))
    unsealed = sa.select(sa.func.max(epochs.c.last_at)).where(~epochs.c.sealed)
    heard = connection.scalar(unsealed.where(on_node(epochs, node)))
    end = max(filter(None, (latest[0], ended, heard)))
    times = {"start": first or latest[-1], "latest": latest[-1], "end": end}
    return {"nodes": nodes} | {name: to_ms(moment) for name, moment in times.items()}


def outline(connection: sa.Connection, window: Window) -> dict[str, list[int]]:
    cell = requests.c
    count = sa.func.count
    troubled = (cell.preemptions > 0) | cell.outcome.not_in(_SERVED)
    bucket = window.bucket_of(cell.arrived_at, BUCKETS, connection.dialect)
    query = sa.select(bucket, count(), count().filter(troubled)).group_by("bucket")
    arrivals = [0] * BUCKETS
    trouble = [0] * BUCKETS
    for place, arrived, hurt in connection.execute(query.where(on_node(requests, window.node))):
        if place in range(BUCKETS):  # a damaged time has none
            arrivals[place] = arrived
            trouble[place] = hurt
    return {"arrivals": arrivals, "troubled": trouble}
