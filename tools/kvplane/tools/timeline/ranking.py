"""What the page ranks requests by. It is all SQL, so that no request of a window is overlooked."""

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from kvplane.controlplane.audit.query.outcomes import AGE_NS, KNOWN_UNTIL
from kvplane.controlplane.audit.query.sql import Microseconds
from kvplane.controlplane.audit.store.tables import events, requests

RANKS = ("waited", "latency")

# The parts of the latency's split in which a request takes part in steps. The rest are waits.
_RUNNING = (
    *("encoding", "prefill", "drafting", "decode", "recompute", "resuming"),
    *("swap", "neighbour_prefill", "scheduler", "between_steps"),
    "earlier_attempts",
)


def measures(dialect: sa.Dialect) -> dict[str, sa.ColumnElement[int]]:
    """For each of RANKS, a request's nanoseconds. For one that has not ended, those so far."""
    cell = requests.c
    greatest = sa.func.max if dialect.name == "sqlite" else sa.func.greatest
    # The split books a wait for the end of a neighbour's prefill as that prefill.
    queued_ns = (Microseconds(cell.admitted_at) - Microseconds(cell.arrived_at)) * 1000
    waited_ns = sa.case(
        (cell.spent_ns.is_(None), sa.func.coalesce(cell.latency_ns, AGE_NS) - _granted_ns()),
        (cell.admitted_at.is_(None), cell.latency_ns),
        else_=greatest(cell.latency_ns - _running_ns(dialect), queued_ns),
    )
    return {"waited": sa.cast(waited_ns, sa.BigInteger), "latency": AGE_NS}


def _running_ns(dialect: sa.Dialect) -> sa.ColumnElement[int]:
    """By the split, which a request has once it has ended."""
    if dialect.name == "sqlite":
        each = sa.func.json_each(requests.c.spent_ns)
    else:
        each = sa.func.json_each_text(sa.cast(requests.c.spent_ns, postgresql.JSON))
    parts = each.table_valued("key", "value")
    total = sa.func.coalesce(sa.func.sum(sa.cast(parts.c.value, sa.BigInteger)), 0)
    return sa.select(total).where(parts.c.key.in_(_RUNNING)).correlate(requests).scalar_subquery()


def _granted_ns() -> sa.ColumnElement[int]:
    """By the events: from each grant to whatever came next."""
    grant = events.alias("a_grant")
    later = events.alias("later_event")
    order = later.c["attempt", "step"]
    after = later.c.request_id == grant.c.request_id
    after &= sa.tuple_(*order) > sa.tuple_(*grant.c["attempt", "step"])
    next_at = sa.select(later.c.at).where(after).order_by(*order).limit(1).correlate(grant)
    until = sa.func.coalesce(next_at.scalar_subquery(), KNOWN_UNTIL)
    total = sa.func.coalesce(sa.func.sum(Microseconds(until) - Microseconds(grant.c.at)), 0)
    own = (grant.c.request_id == requests.c.id) & (grant.c.verdict == "granted")
    return sa.select(total * 1000).where(own).correlate(requests).scalar_subquery()
