"""How and when a request ended, also if its node could not record that.

A request is `lost` if the audit lacks its end and its epoch is over. That is worked out as it is
read and never stored, so an end that is shipped late still corrects it. A short silence proves
nothing, since the node may only be cut off from the schedulers.

Each constant is an expression for a query on `requests`, and needs no join.
"""

from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from kvplane.contract.record import epoch as epoch_name
from kvplane.controlplane.audit.query.sql import MICROSECOND, Microseconds, part_of
from kvplane.controlplane.audit.store.cells import Text, UtcTime
from kvplane.controlplane.audit.store.tables import UNFINISHED, deliveries, epochs, requests

LOST = "lost"

# A node with live requests ships a segment each second.
_QUIET = timedelta(seconds=3)
# A pod that is replaced under another name, and without its spool, leaves only silence.
_GIVEN_UP = timedelta(hours=1)


def has_successor(own: sa.FromClause) -> sa.ColumnElement[bool]:
    """Whether a later epoch has taken the seat or the name of this row of `epochs`."""
    later = epochs.alias("later")
    seat = part_of(own.c.epoch, epoch_name.SEAT)
    took_seat = (seat != "") & (part_of(later.c.epoch, epoch_name.SEAT) == seat)
    # A node of an earlier release has no seat, and is named HOST. Upgraded, it is HOST:PORT.
    host = sa.func.substr(later.c.node, 1, sa.func.length(own.c.node) + 1)
    is_namesake = (later.c.node == own.c.node) | ((seat == "") & (host == own.c.node + ":"))
    # Two live nodes can have one name, as all of a host's had in earlier releases.
    took_name = is_namesake & _is_silent(own, _QUIET)
    return sa.exists().where(later.c.started_at > own.c.last_at, took_seat | took_name)


def _is_silent(own: sa.FromClause, length: timedelta) -> sa.ColumnElement[bool]:
    start = sa.bindparam(None, type_=UtcTime, callable_=lambda: datetime.now(UTC) - length)
    return own.c.last_at < start


def _ended_epochs() -> sa.Select[str]:
    own = epochs.alias("own")
    # While no node is heard, it may be the schedulers or the database that are away.
    newest = sa.select(sa.func.max(epochs.alias("any_epoch").c.last_at)).scalar_subquery()
    is_outlived = Microseconds(newest) - Microseconds(own.c.last_at) > _GIVEN_UP // MICROSECOND
    is_given_up = _is_silent(own, _GIVEN_UP) & is_outlived
    return sa.select(own.c.epoch).where(own.c.sealed | is_given_up | has_successor(own))


_is_lost = (requests.c.outcome == UNFINISHED) & requests.c.epoch.in_(_ended_epochs())
CAME_AT = sa.func.coalesce(requests.c.resumed_at, requests.c.arrived_at)
"""When it came to its node."""

_epoch = epochs.alias("its_epoch")
_last_heard = sa.select(_epoch.c.last_at).where(
    _epoch.c.epoch == requests.c.epoch, _epoch.c.last_at > CAME_AT
)
_delivery = deliveries.alias("its_delivery")
_lag_ns = sa.select(_delivery.c.lag_ns).where(_delivery.c.request_id == requests.c.id)

OUTCOME = sa.type_coerce(sa.case((_is_lost, LOST), else_=requests.c.outcome), Text)

KNOWN_UNTIL = sa.func.coalesce(
    requests.c.ended_at, _last_heard.correlate(requests).scalar_subquery(), CAME_AT
)
"""Its end, or else the last that was heard of its node."""

ENDED_AT = sa.case((_is_lost, KNOWN_UNTIL), else_=requests.c.ended_at)
"""Empty only while it is unfinished."""

AGE_NS = sa.func.coalesce(
    requests.c.latency_ns + sa.func.coalesce(_lag_ns.correlate(requests).scalar_subquery(), 0),
    (Microseconds(KNOWN_UNTIL) - Microseconds(requests.c.arrived_at)) * 1000,
)
"""Its latency, with a slow reader's lag, or as much of it as is known so far."""

LATENCY_NS = sa.case((OUTCOME != UNFINISHED, AGE_NS))

_READ_AS = {"outcome": OUTCOME, "ended_at": ENDED_AT}
COLUMNS = [_READ_AS.get(column.name, column).label(column.name) for column in requests.c]
"""All of `requests`, with the outcome and the end of a lost one."""

CELLS = {column.name: column for column in COLUMNS}
