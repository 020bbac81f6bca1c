"""The requests of a window, each as a lane of the states that it went through."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from kvplane.controlplane.audit.query.selection import Selection
from kvplane.controlplane.audit.store.tables import epochs, events, requests
from kvplane.tools.timeline.window import Window, to_ms

MOST_LANES = 400
MOST_MATCHES = 50

Lane = dict[str, Any]

_NAMED = ("id", "alias", "node", "tenant", "service_class", "priority", "outcome")
_WORK = ("prefill", "decode", "turns")


class Stretch(NamedTuple):
    """It lasts until the next one begins, or the request ends."""

    start_ms: float
    state: str  # one of _WORK, or waiting, paused (it keeps its KV) or evicted
    reason: str = ""
    other: str = ""  # the beneficiary, or the request that it waits for


def in_window(
    connection: sa.Connection, window: Window, text: str, selected: str
) -> dict[str, Any]:
    """The lanes include the selected request, and the beneficiaries of those that are shown."""
    cell = requests.c
    live = Selection(node=window.node or None, since=window.start, until=window.end).of_requests()
    wanted = sa.and_(*live, _matches(text) if text else sa.true())
    chosen = set(connection.scalars(sa.select(cell.id).where(wanted).limit(MOST_LANES + 1)))
    total = len(chosen)
    if total > MOST_LANES:
        total = connection.scalar(sa.select(sa.func.count()).where(wanted)) or 0
        chosen = _most_delayed(connection, wanted)
    shown = len(chosen)
    chosen.add(selected)
    beneficiaries = sa.select(events.c.beneficiary).distinct().limit(MOST_LANES)
    for victims in ([selected], chosen.copy()):
        theirs = events.c.request_id.in_(victims) & events.c.at.between(window.start, window.end)
        chosen |= set(connection.scalars(beneficiaries.where(theirs))) - {None}
    return {"total": total, "shown": shown, "lanes": lanes(connection, chosen)}


def search(connection: sa.Connection, text: str) -> list[Lane]:
    """The request with this id; or else the latest with this alias or trace id, or that match."""
    cell = requests.c
    named = (cell.alias == text) | (cell.trace_id == text.lower())
    for wanted in (cell.id == text, named, _matches(text)):
        query = sa.select(cell.id).where(wanted).order_by(cell.arrived_at.desc())
        if ids := connection.scalars(query.limit(MOST_MATCHES)).all():
            return lanes(connection, ids)
    return []


def lanes(connection: sa.Connection, ids: Collection[str]) -> list[Lane]:
    """In order of arrival."""
    of_request = defaultdict(list)
    event = events.c
    told = sa.select(event.request_id, event.at, event.verdict, event.reason, event.coalesced)
    told = told.add_columns(event.beneficiary, event.waits_for).where(event.request_id.in_(ids))
    for change in connection.execute(told.order_by(event.request_id, event.step)):
        of_request[change.request_id].append(change)
    query = sa.select(requests, epochs.c.last_at).outerjoin(
        epochs, epochs.c.epoch == requests.c.epoch
    )
    query = query.where(requests.c.id.in_(ids)).order_by(requests.c.arrived_at, requests.c.id)
    return [_lane(row, of_request[row["id"]]) for row in connection.execute(query).mappings()]


def _most_delayed(connection: sa.Connection, wanted: sa.ColumnElement[bool]) -> set[str]:
    """The most evicted, the oldest that have not ended, and the slowest to their first token."""
    cell = requests.c
    ids = sa.select(requests.c.id).where(wanted)
    evicted = ids.where(cell.preemptions > 0).order_by(cell.preemptions.desc(), cell.id)
    unfinished = ids.where(cell.ended_at.is_(None)).order_by(cell.arrived_at)
    slow = ids.order_by(sa.func.coalesce(cell.ttft_ns, cell.latency_ns).desc().nulls_last())
    chosen: set[str] = set()
    for query, most in (
        (evicted, MOST_LANES // 4),
        (unfinished, MOST_LANES // 4),
        (slow, MOST_LANES),
    ):
        for request_id in connection.scalars(query.limit(most)).all():
            if len(chosen) < MOST_LANES:
                chosen.add(request_id)
    return chosen


def _matches(text: str) -> sa.ColumnElement[bool]:
    cell = requests.c
    parts = (
        column.icontains(text, autoescape=True) for column in (cell.id, cell.alias, cell.tenant)
    )
    wholes = (column == text for column in (cell.trace_id, cell.service_class, cell.outcome))
    return sa.or_(*parts, *wholes)


def _lane(request: sa.RowMapping, changes: Sequence[Any]) -> Lane:
    stretches = list(_stretches(request, changes))
    if first_token_at := request["first_token_at"]:
        stretches = _with_decode(stretches, to_ms(first_token_at))
    last_heard = request["ended_at"] or request["last_at"] or request["arrived_at"]
    end_ms = max(to_ms(last_heard), stretches[-1].start_ms)
    ends = [stretch.start_ms for stretch in stretches[1:]] + [end_ms]
    waits = (e - s.start_ms for s, e in zip(stretches, ends, strict=True) if s.state not in _WORK)
    named = {name: request[name] for name in _NAMED}
    return named | {"stretches": stretches, "end": end_ms, "waited": round(sum(waits), 3)}


def _stretches(request: sa.RowMapping, changes: Sequence[Any]) -> Iterator[Stretch]:
    # An unfinished request's row does not yet tell of its first token.
    work = "prefill" if request["ended_at"] else "turns"
    current = Stretch(to_ms(request["arrived_at"]), "waiting")
    resident = False
    for change in changes:
        at_ms = to_ms(change.at)
        if change.verdict == "granted":
            new = Stretch(at_ms, work)
            resident = True
        elif change.verdict == "preempted":
            new = Stretch(at_ms, "evicted", other=change.beneficiary)
            resident = False
        elif current.state == "evicted":
            continue
        else:
            state = "paused" if resident else "waiting"
            new = Stretch(at_ms, state, reason=change.reason, other=change.waits_for or "")
        if change.coalesced and current.state not in ("waiting", "evicted"):
            current = Stretch(current.start_ms, "turns")  # the audit left its flapping out
        if new[1:] != current[1:]:
            yield current
            current = new
    yield current


def _with_decode(stretches: list[Stretch], first_token_ms: float) -> list[Stretch]:
    """No verdict changes at the first token, so the events do not show it."""
    before = [stretch for stretch in stretches if stretch.start_ms < first_token_ms]
    after = [s._replace(start_ms=first_token_ms) for s in before[-1:] if s.state == "prefill"]
    after += stretches[len(before) :]
    return before + [s._replace(state="decode") if s.state == "prefill" else s for s in after]
