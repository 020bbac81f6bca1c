"""One request's waits: who held what it lacked, and who was ahead of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from kvplane.contract.footprint import Column
from kvplane.controlplane.audit.query.attribution import (
    Charge,
    Holders,
    Resource,
    charges,
    has_own_reason,
    leads_the_queue,
)
from kvplane.controlplane.audit.query.decisions import footprint_of
from kvplane.controlplane.audit.query.outcomes import KNOWN_UNTIL
from kvplane.controlplane.audit.query.spans import Amounts, Spans, overlap
from kvplane.controlplane.audit.query.sql import of_all_attempts
from kvplane.controlplane.audit.query.usage import Usage
from kvplane.controlplane.audit.store.tables import events, requests

Wait = dict[str, Any]

_US_PER_S = 10**6
_LEAST_US = 0.01  # below this, a share is rounding
_MOST_LISTED = 10
_PIECES = 32  # of a life, in each of which a holder's KV is taken to be constant
# No index finds those that were live at a moment. They are sought among so many that ended next.
_MOST_SEARCHED = 100_000


class Other(NamedTuple):
    id: str
    tenant: str
    priority: int
    is_younger: bool


class Waits(NamedTuple):
    causes: list[Wait]  # as docs/explain.md gives them
    ahead: list[Other]  # while it was behind others
    sole_ahead: str  # one that was ahead for all that time, if there were no others
    admitted_first: list[Other]  # while it was queued
    holders: list[Other]  # of a slot, while it was queued
    prefill_was_encoding: bool  # most of the prefill by which its neighbours delayed it


def usage_around(connection: sa.Connection, rows: Sequence[sa.RowMapping]) -> Usage:
    """Of all that were live together with these requests of one epoch."""
    cell = requests.c
    epoch = rows[0]["epoch"]
    ids = [row["id"] for row in rows]
    until = connection.scalar(sa.select(sa.func.max(KNOWN_UNTIL)).where(cell.id.in_(ids)))
    first = sa.select(sa.func.min(events.c.sequence)).where(events.c.request_id.in_(ids))
    first = first.where(events.c.epoch + "" == epoch)
    # A row belongs to the segment of its end.
    later = (cell.epoch == epoch) & (cell.sequence >= (connection.scalar(first) or 0) - 1)
    last = sa.select(cell.sequence).where(later).order_by(cell.sequence).offset(_MOST_SEARCHED)
    if (sequence := connection.scalar(last.limit(1))) is not None:
        later &= cell.sequence <= max(sequence, *(row["sequence"] or 0 for row in rows))
    came = cell.arrived_at <= until
    since = min(row["arrived_at"] for row in rows)
    ended = sa.select(cell.id).where(later, came, sa.func.coalesce(cell.ended_at, until) >= since)
    # As a sum the epoch is no use to an index, so the narrow one on the end is taken.
    unfinished = sa.select(cell.id).where(cell.ended_at.is_(None), cell.epoch + "" == epoch, came)
    live = set(ids)
    for query in (*of_all_attempts(ended), *of_all_attempts(unfinished)):
        live.update(connection.scalars(query))
    # As literals, since there may be more of them than a statement may have parameters.
    listed = sa.bindparam("live", sorted(live), sa.Text, expanding=True, literal_execute=True)
    footprint = footprint_of(connection, rows[0]["node"], epoch)
    return Usage(connection, epoch, cell.id.in_(listed) & (cell.epoch + "" == epoch), footprint)


def waits_of(usage: Usage, request_id: str) -> Waits:
    number = usage.numbers[request_id]
    start = int(usage.requests.arrived[number])
    end = int(usage.requests.known_until[number])

    def pieces(spans: Spans) -> Spans:
        others = spans[spans.request != number].within(start, end)
        return others.cut(max(1, (end - start) // _PIECES))

    holders = Holders.of(usage, pieces)
    found = charges(usage, holders, waiters=np.arange(len(usage.ids)) == number)
    causes = [_cause(usage, charge, number) for charge in found]
    queued = usage.queued[usage.queued.request == number]
    behind = queued[~has_own_reason(queued) & (queued.value > 0)].counted()
    queued = queued.counted()
    ahead = _ahead(usage, number, behind)
    return Waits(
        causes=sorted(causes, key=lambda cause: -cause["seconds"]),
        ahead=_others(usage, ahead, number),
        sole_ahead=_sole(usage, ahead, behind),
        admitted_first=_others(usage, _admitted_during(usage, queued), number),
        holders=_others(usage, usage.slots.request[overlap(usage.slots, queued) > 0], number),
        prefill_was_encoding=_was_encoding(usage, causes),
    )


def _was_encoding(usage: Usage, causes: list[Wait]) -> bool:
    shares = [each for wait in causes if wait["resource"] == "prefill" for each in wait["requests"]]
    blamed_s = np.array([each["seconds"] for each in shares])
    encoding_s = usage.requests.encoding[[usage.numbers[each["id"]] for each in shares]] / _US_PER_S
    return bool(2 * np.minimum(blamed_s, encoding_s).sum() > blamed_s.sum())


def _cause(usage: Usage, charge: Charge, waiter: int) -> Wait:
    by_request = _by_request(usage, charge.shares, charge.shares.value)
    if charge.resource is Resource.PREFILL:  # shared by tokens, which may overstate a time
        exposed = usage.exposed[usage.exposed.request == waiter]
        together = _by_request(usage, usage.slots, overlap(usage.slots, exposed))
        by_request = np.minimum(by_request, together)
    by_request[by_request < _LEAST_US] = 0
    by_request /= _US_PER_S
    by_tenant = np.bincount(usage.tenant, by_request).astype(np.float64)
    requests_listed, other_requests_s = _largest(by_request)
    tenants_listed, other_tenants_s = _largest(by_tenant)
    seconds = charge.waited / _US_PER_S
    return {
        "resource": str(charge.resource),
        "reason": charge.reason and charge.reason.name.lower(),
        "seconds": seconds,
        "tenants": [
            {"tenant": usage.tenants[each], "seconds": by_tenant.item(each)}
            for each in tenants_listed
        ],
        "other_tenants_s": other_tenants_s,
        "requests": [
            {
                "id": usage.ids[each],
                "tenant": usage.tenants[usage.tenant[each]],
                "seconds": by_request.item(each),
            }
            for each in requests_listed
        ],
        "other_requests_s": other_requests_s,
        "unattributed_s": max(0.0, round(seconds - float(by_request.sum()), 9)),
    }


def unattributed(seconds: float) -> Wait:
    """For waits whose events were left out."""
    nobody: Wait = {"tenants": [], "other_tenants_s": 0.0, "requests": [], "other_requests_s": 0.0}
    return {
        "resource": None,
        "reason": None,
        "seconds": seconds,
        **nobody,
        "unattributed_s": seconds,
    }


def _by_request(usage: Usage, spans: Spans, amounts: Amounts) -> Amounts:
    return np.bincount(spans.request, amounts, len(usage.ids)).astype(np.float64)


def _largest(seconds: Amounts) -> tuple[list[int], float]:
    """The places of the largest few, and the sum of the rest."""
    order = np.argsort(-seconds.round(9), kind="stable")[: np.count_nonzero(seconds)]
    return order[:_MOST_LISTED].tolist(), float(seconds[order[_MOST_LISTED:]].sum())


def _admitted_during(usage: Usage, waits: Spans) -> Column:
    return usage.admissions.request[waits.total_at(usage.admissions.start) > 0]


def _ahead(usage: Usage, number: int, behind: Spans) -> Column:
    """Those that were admitted meanwhile or led the queue, and elders that it never passed."""
    cell = usage.requests
    beside = usage.queued[overlap(usage.queued, behind) > 0]
    admitted = usage.admissions.start[usage.admissions.request == number, np.newaxis]
    queued = usage.queued
    passed = queued.request[((queued.start <= admitted) & (admitted < queued.end)).any(axis=0)]
    is_elder = (cell.arrived < cell.arrived[number]) & (cell.priority <= cell.priority[number])
    elders = np.setdiff1d(beside.request[is_elder[beside.request]], passed)
    heads = beside.request[leads_the_queue(beside)]
    return np.unique(np.concatenate((_admitted_during(usage, behind), heads, elders)))


def _sole(usage: Usage, ahead: Column, behind: Spans) -> str:
    if len(ahead) != 1:
        return ""
    together = overlap(usage.queued[usage.queued.request == ahead[0]], behind).sum()
    return usage.ids[ahead[0]] if together >= behind.length.sum() else ""


def _others(usage: Usage, numbers: Column, own: int) -> list[Other]:
    cell = usage.requests
    return [
        Other(
            id=usage.ids[each],
            tenant=usage.tenants[usage.tenant[each]],
            priority=cell.priority.item(each),
            is_younger=cell.arrived.item(each) > cell.arrived.item(own),
        )
        for each in np.setdiff1d(numbers, [own]).tolist()
    ]
