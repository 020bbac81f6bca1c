"""Which requests get a lane or a place in a list, and how many there are in all."""

from typing import Any

import sqlalchemy as sa

from kvplane.controlplane.audit.store.tables import events, requests
from kvplane.tools.timeline.filters import Condition, matches
from kvplane.tools.timeline.lanes import lanes
from kvplane.tools.timeline.ranking import measures
from kvplane.tools.timeline.window import Window

MOST_LANES = 1000

_SAMPLED = 4  # requests for each lane
_NEWEST_FIRST = requests.c.arrived_at.desc()


def in_window(
    connection: sa.Connection,
    window: Window,
    filters: list[Condition],
    *,
    rank: str,
    listed: int,
    selected: str,
    newest: bool,
) -> dict[str, Any]:
    """The first `listed` by rank, and the lanes.

    If too many match, the first by rank get a lane, or with `newest` the last to arrive.
    The selected request and the other side of its evictions get one even if they do not match.
    """
    wanted = sa.and_(window.live(connection.dialect), *filters)
    total = _count(connection, wanted)
    measure = measures(connection.dialect)[rank]
    prunes = rank == "waited" and total > _SAMPLED * MOST_LANES
    contenders = wanted & _may_lead(connection, wanted, measure) if prunes else wanted
    chosen = _first(connection, contenders, measure.desc(), MOST_LANES)
    ranked = chosen[:listed]
    if newest and total > MOST_LANES:
        chosen = _first(connection, wanted, _NEWEST_FIRST, MOST_LANES)

    event = events.c
    others = _evicting(connection, window, event.beneficiary, event.request_id == selected)
    others |= _evicting(connection, window, event.request_id, event.beneficiary == selected)
    if not filters and total > MOST_LANES:  # or their arrows would be missing
        others |= _evicting(connection, window, event.beneficiary, event.request_id.in_(chosen))
    found = lanes(connection, {*chosen, *ranked, selected, *others}, wanted)
    return {"total": total, "shown": len(chosen), "ranked": ranked, "lanes": found}


def search(connection: sa.Connection, words: str, listed: int) -> dict[str, Any]:
    """The latest `listed` requests that match, of all in the audit."""
    for by, wanted in matches(connection, words):
        if ids := _first(connection, wanted, _NEWEST_FIRST, listed):
            total = len(ids) if len(ids) < listed else _count(connection, wanted)
            return {"by": by, "total": total, "lanes": lanes(connection, ids, sa.true())}
    return {"by": None, "total": 0, "lanes": []}


def _first(
    connection: sa.Connection, wanted: Condition, order: sa.UnaryExpression[Any], most: int
) -> list[str]:
    query = sa.select(requests.c.id).where(wanted).order_by(order, requests.c.id.desc())
    return list(connection.scalars(query.limit(most)))


def _may_lead(
    connection: sa.Connection, wanted: Condition, waited_ns: sa.ColumnElement[int]
) -> Condition:
    """A wait is slow to work out, but no longer than the latency, which rules most requests out."""
    latency_ns = requests.c.latency_ns
    slowest = sa.select(requests.c.id).where(wanted).order_by(latency_ns.desc().nulls_last())
    sample = requests.c.id.in_(slowest.limit(_SAMPLED * MOST_LANES).correlate(None))
    waits = sa.select(waited_ns).where(sample).order_by(waited_ns.desc())
    to_beat_ns = connection.scalar(waits.offset(MOST_LANES - 1).limit(1)) or 0
    return latency_ns.is_(None) | (latency_ns >= to_beat_ns)


def _count(connection: sa.Connection, wanted: Condition) -> int:
    return connection.scalar(sa.select(sa.func.count()).select_from(requests).where(wanted)) or 0


def _evicting(
    connection: sa.Connection, window: Window, side: sa.Column[str], known: Condition
) -> set[str]:
    """One side of the window's evictions, given the other."""
    evictions = events.c.beneficiary.is_not(None) & events.c.at.between(window.start, window.end)
    return set(
        connection.scalars(sa.select(side).where(evictions, known).distinct().limit(MOST_LANES))
    )
