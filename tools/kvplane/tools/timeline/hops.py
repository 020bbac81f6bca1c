"""Where a request changed its node."""

from collections import defaultdict
from collections.abc import Collection
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import sqlalchemy as sa

from kvplane.controlplane.audit.query.journey import unheard_attempts
from kvplane.controlplane.audit.query.outcomes import CAME_AT, KNOWN_UNTIL
from kvplane.controlplane.audit.query.sql import of_all_attempts
from kvplane.controlplane.audit.store.tables import placements, requests
from kvplane.tools.timeline.window import to_ms


class Hop(NamedTuple):
    attempt: int  # that it begins
    left_ms: float
    came_ms: float
    source: str
    target: str
    verdict: str  # empty until its router has shipped the placement


def hops(connection: sa.Connection, ids: Collection[str]) -> dict[str, list[Hop]]:
    """By request, for those that have any."""
    cell = requests.c
    travelled = sa.select(cell.id).where(cell.id.in_(ids), cell.attempt > 0)
    ids = connection.scalars(travelled).all()
    verdict = sa.select(placements.c.verdict).filter_by(request_id=cell.id, attempt=cell.attempt)
    query = sa.select(
        *cell["id", "attempt", "node"],
        CAME_AT.label("came_at"),
        KNOWN_UNTIL.label("left_at"),
        verdict.correlate(requests).scalar_subquery().label("verdict"),
    )
    attempts = defaultdict(list)
    unheard = unheard_attempts(ids).add_columns(
        placements.c.at.label("came_at"), placements.c.at.label("left_at")
    )
    for each in (*of_all_attempts(query.where(cell.id.in_(ids))), unheard):
        for row in connection.execute(each):
            attempts[row.id].append(row)
    return {
        request_id: [
            Hop(
                attempt=after.attempt,
                left_ms=to_ms(min(before.left_at, after.came_at)),  # one that is cut off runs on
                came_ms=to_ms(after.came_at),
                source=before.node,
                target=after.node,
                verdict=after.verdict or "",
            )
            for before, after in pairwise(sorted(rows, key=attrgetter("attempt")))
        ]
        for request_id, rows in attempts.items()
    }
