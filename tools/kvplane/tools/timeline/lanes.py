"""A request as a lane of the states that it went through."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import sqlalchemy as sa

from kvplane.controlplane.audit.query.outcomes import KNOWN_UNTIL, OUTCOME
from kvplane.controlplane.audit.query.usage import BEFORE_QUEUE, read_split
from kvplane.controlplane.audit.store.tables import UNFINISHED, events, requests
from kvplane.tools.timeline.hops import Hop, hops
from kvplane.tools.timeline.ranking import RANKS, measures
from kvplane.tools.timeline.window import to_ms

Lane = dict[str, Any]

_NAMED = ("id", "node", "tenant", "service_class", "priority", "outcome", "matches")
# A node with live requests ships a segment each second, unless a step takes longer.
_SILENCE_MS = 120_000


class Stretch(NamedTuple):
    """It lasts until the next one begins, or the request ends."""

    start_ms: float
    state: str  # encoding, prefill, decode, turns, waiting, paused (it keeps its KV) or evicted
    reason: str = ""
    other: str = ""  # the beneficiary, or the request that it waited for at first


def lanes(
    connection: sa.Connection, ids: Collection[str], wanted: sa.ColumnElement[bool]
) -> list[Lane]:
    """In order of arrival. Each says whether it `matches` what is wanted."""
    of_request = defaultdict(list)
    event = events.c
    told = sa.select(*event["request_id", "attempt", "at", "verdict", "reason", "coalesced"])
    told = told.add_columns(event.beneficiary, event.waits_for).where(event.request_id.in_(ids))
    for change in connection.execute(told.order_by(event.request_id, event.attempt, event.step)):
        of_request[change.request_id].append(change)
    cell = requests.c
    query = sa.select(
        *cell["id", "node", "tenant", "service_class", "priority"],
        *cell["arrived_at", "first_token_at", "ended_at", "spent_ns"],
        OUTCOME.label("outcome"),
        KNOWN_UNTIL.label("known_until"),
        wanted.label("matches"),
        *(ns.label(rank) for rank, ns in measures(connection.dialect).items()),
    )
    query = query.where(cell.id.in_(ids)).order_by(cell.arrived_at, cell.id)
    ways = hops(connection, ids)
    rows = connection.execute(query).mappings()
    return [_lane(row, of_request[row["id"]], ways.get(row["id"], [])) for row in rows]


def _lane(request: sa.RowMapping, changes: Sequence[Any], way: Sequence[Hop]) -> Lane:
    stretches = _across_nodes(request, changes, way)
    if first_token_at := request["first_token_at"]:
        stretches = _with_decode(stretches, to_ms(first_token_at))
    end_ms = max(to_ms(request["known_until"]), stretches[-1].start_ms)
    if encoding_ns := read_split(request["spent_ns"]).get("encoding"):
        stretches = list(_with_encoding(stretches, end_ms, encoding_ns / 1e6))
    named = {name: request[name] for name in _NAMED}
    measured = {rank: round(max(request[rank] or 0, 0) / 1e6, 3) for rank in RANKS}
    is_silent = request["outcome"] == UNFINISHED and time.time() * 1000 - end_ms > _SILENCE_MS
    drawn = {"stretches": stretches, "hops": [hop._asdict() for hop in way], "end": end_ms}
    return named | measured | drawn | {"is_silent": is_silent}


def _across_nodes(
    request: sa.RowMapping, changes: Sequence[Any], way: Sequence[Hop]
) -> list[Stretch]:
    # An unfinished request's row does not yet tell of its first token.
    work = "prefill" if request["ended_at"] else "turns"
    *stretches, first = _before_the_queue(request)
    second = way[0].attempt if way else math.inf
    stretches += _on_a_node(first, (each for each in changes if each.attempt < second), work)
    for hop in way:
        came = Stretch(hop.came_ms, "waiting")
        stretches.append(Stretch(hop.left_ms, "waiting", reason="between_nodes"))
        stretches += _on_a_node(came, (c for c in changes if c.attempt == hop.attempt), work)
    if not way:
        return stretches
    # Two nodes' clocks may differ.
    starts = accumulate((stretch.start_ms for stretch in stretches), max)
    return [each._replace(start_ms=ms) for each, ms in zip(stretches, starts, strict=True)]


def _before_the_queue(request: sa.RowMapping) -> Iterator[Stretch]:
    """The last is its wait for a first verdict."""
    queued_ms = to_ms(request["arrived_at"])
    spent_ns = read_split(request["spent_ns"])
    for part in filter(spent_ns.get, BEFORE_QUEUE):
        yield Stretch(queued_ms, "waiting", reason=part)
        queued_ms = round(queued_ms + spent_ns[part] / 1e6, 3)
    yield Stretch(queued_ms, "waiting")


def _on_a_node(current: Stretch, changes: Iterable[Any], work: str) -> Iterator[Stretch]:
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


def _with_encoding(stretches: list[Stretch], end_ms: float, left_ms: float) -> Iterator[Stretch]:
    """The rows say how long the encoder ran, but not when. It is drawn at the start of prefill."""
    ends_ms = [*(stretch.start_ms for stretch in stretches[1:]), end_ms]
    for stretch, until_ms in zip(stretches, ends_ms, strict=True):
        if stretch.state != "prefill" or left_ms <= 0:
            yield stretch
            continue
        yield stretch._replace(state="encoding")
        if stretch.start_ms + left_ms < until_ms:
            yield stretch._replace(start_ms=round(stretch.start_ms + left_ms, 3))
        left_ms -= until_ms - stretch.start_ms
