"""One request's story. All but its advice comes from rows, which outlive the segments."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa

from kvplane.common.words import counted
from kvplane.controlplane.audit.query import wording
from kvplane.controlplane.audit.query.advice import advice
from kvplane.controlplane.audit.query.counts import read_counts
from kvplane.controlplane.audit.query.decisions import decisions
from kvplane.controlplane.audit.query.journey import Event, earlier_attempts, events_of
from kvplane.controlplane.audit.query.lookup import require
from kvplane.controlplane.audit.query.outcomes import KNOWN_UNTIL, LOST, has_successor
from kvplane.controlplane.audit.query.sql import MICROSECOND, to_microseconds
from kvplane.controlplane.audit.query.usage import Usage, read_split
from kvplane.controlplane.audit.query.waits import Waits, unattributed, usage_around, waits_of
from kvplane.controlplane.audit.store.database import Database
from kvplane.controlplane.audit.store.tables import (
    BOOKKEEPING,
    UNFINISHED,
    deliveries,
    epochs,
    events,
    requests,
    segments,
)

Story = dict[str, Any]

_NS_PER_S = 10**9
_SEGMENT_SPAN = timedelta(seconds=2)
_READ_TOGETHER = timedelta(minutes=1)
_LONG_SILENCE = timedelta(minutes=2)
_MOST_NAMED = 3


def stories(database: Database, name: str) -> list[Story]:
    """The requests of this response, caller's id or trace, oldest first."""
    with database.transaction() as connection:
        return tell(connection, require(database, connection, name))


def tell(connection: sa.Connection, rows: Sequence[sa.RowMapping]) -> list[Story]:
    """The stories of rows that `find` gave."""
    told: dict[str, Story] = {}
    for neighbours in _neighbourhoods(rows):
        usage = usage_around(connection, neighbours)
        told |= {row["id"]: _story(connection, dict(row), usage) for row in neighbours}
    return [told[row["id"]] for row in rows]


def _neighbourhoods(rows: Sequence[sa.RowMapping]) -> Iterator[list[sa.RowMapping]]:
    """Requests that met much the same others, as the choices of a response do."""
    group: list[sa.RowMapping] = []
    for row in sorted(rows, key=lambda row: (row["epoch"], row["arrived_at"])):
        if group and (
            row["epoch"] != group[0]["epoch"]
            or row["arrived_at"] - group[0]["arrived_at"] > _READ_TOGETHER
        ):
            yield group
            group = []
        group.append(row)
    if group:
        yield group


def _story(connection: sa.Connection, row: Story, usage: Usage) -> Story:
    epoch = connection.execute(sa.select(epochs).filter_by(epoch=row["epoch"])).first()
    until = connection.execute(
        sa.select(KNOWN_UNTIL).where(requests.c.id == row["id"])
    ).scalar_one()
    hidden = (*BOOKKEEPING, "spent_ns", "latency_ns", "ttft_ns")
    story = {name: cell for name, cell in row.items() if name not in hidden}
    story |= read_counts(connection, [row])[0]
    story["earlier_attempts"] = earlier_attempts(connection, row["id"])
    all_events = events_of(connection, row["id"])
    # Its split, its waits and the advice are of its last node.
    story["events"] = [e for e in all_events if e["attempt"] == row["attempt"] and "step" in e]
    stretches = _stretches(story, until)
    spent = Counter(read_split(row["spent_ns"]))
    if not spent:
        for event, ended in stretches:
            spent[_part(event)] += max(0, (ended - event["at"]) // MICROSECOND * 1000)
    lag = sa.select(deliveries.c.lag_ns).filter_by(request_id=row["id"])
    spent["slow_reader"] = connection.scalar(lag) or 0
    story["ttft_s"] = row["ttft_ns"] and row["ttft_ns"] / _NS_PER_S
    story["latency_s"] = spent.total() / _NS_PER_S
    story["split"] = [
        {"part": part, "seconds": ns / _NS_PER_S, "text": wording.part(part)}
        for part, ns in spent.most_common()
        if ns
    ]
    victims = (
        sa.select(events.c.request_id).filter_by(beneficiary=row["id"]).order_by("attempt", "step")
    )
    story["evicted"] = list(dict.fromkeys(connection.scalars(victims)))
    waits = waits_of(usage, row["id"])
    story["waits"] = waits.causes + _left_out(story, waits)
    story["ahead"] = _ahead(waits)
    is_silent = datetime.now(UTC) - until > _LONG_SILENCE
    story["answer"] = wording.answer(
        story, waits, _evictors(connection, story), is_silent=is_silent
    )
    story["notes"] = [*wording.holders(story, waits), *wording.before_the_queue(story)]
    story["notes"] += map(wording.earlier_attempt, story["earlier_attempts"])
    story["notes"] += _caveats(connection, row, until)
    if epoch and usage.began_elsewhere:
        story["notes"] += _begun_elsewhere(row, usage, epoch.started_at)
    if epoch and row["outcome"] in (UNFINISHED, LOST):
        story["notes"].append(_why_no_end(connection, row, until, is_silent))
    if epoch and row["sequence"] is not None and row["sequence"] < epoch.pruned:
        story["notes"].append("Its segments are pruned, so its steps cannot be replayed.")
    else:
        story["notes"] += _advice(connection, story, stretches, waits)
    return story | {"events": all_events}


def _stretches(story: Story, until: datetime) -> list[tuple[Event, datetime]]:
    """The arrival and each event, with the time at which the next one came."""
    starts = [{"at": story["arrived_at"], "verdict": "intake"}, *story["events"]]
    if story["resumed_at"]:
        starts[0]["verdict"] = "earlier_attempts"
        starts.insert(1, {"at": story["resumed_at"], "verdict": "intake"})
    return list(zip(starts, [*(event["at"] for event in starts[1:]), until], strict=True))


def _part(event: Event) -> str:
    name: str = event.get("reason") or event["verdict"]
    return "running" if name == "granted" else name


def _left_out(story: Story, waits: Waits) -> list[dict[str, Any]]:
    """The split counts the waits of a request that flaps, though most of its events are gone."""
    if not any(event["coalesced"] for event in story["events"]):
        return []
    deferred_s = sum(
        each["seconds"] for each in story["split"] if wording.is_deferral(each["part"])
    )
    covered_s = sum(each["seconds"] for each in waits.causes if each["resource"] != "prefill")
    rest_s = round(deferred_s - covered_s, 6)
    return [unattributed(rest_s)] if rest_s > 0 else []


def _ahead(waits: Waits) -> list[dict[str, Any]]:
    tenants = Counter(other.tenant for other in waits.ahead).most_common()
    return [{"tenant": tenant, "requests": count} for tenant, count in tenants]


def _evictors(connection: sa.Connection, story: Story) -> list[str]:
    evictors = dict.fromkeys(e["beneficiary"] for e in story["events"] if "beneficiary" in e)
    named = [_named(connection, evictor) for evictor in list(evictors)[:_MOST_NAMED]]
    if len(evictors) > _MOST_NAMED:
        named[-1] += f" and {len(evictors) - _MOST_NAMED} more"
    return named


def _named(connection: sa.Connection, request_id: str) -> str:
    priority = connection.scalar(sa.select(requests.c.priority).filter_by(id=request_id))
    return request_id if priority is None else f"{request_id} (priority {priority})"


def _advice(
    connection: sa.Connection, story: Story, stretches: list[tuple[Event, datetime]], waits: Waits
) -> list[str]:
    """By the decision that began its longest wait, or else its longest run."""
    if not story["events"]:
        return []
    of_events = stretches[-len(story["events"]) :]
    event, _ = max(of_events, key=lambda each: ("reason" in each[0], each[1] - each[0]["at"]))
    source = sa.select(events.c.sequence).filter_by(
        request_id=story["id"], attempt=event["attempt"], step=event["step"]
    )
    sequence = connection.scalar(source) or 0
    for snapshot, plan in decisions(connection, story["node"], story["epoch"], sequence):
        if snapshot.step >= event["step"]:
            return advice(story, waits, snapshot, plan)
    return []


def _begun_elsewhere(row: Story, usage: Usage, changed_at: datetime) -> Iterator[str]:
    before = "in the database that its node used before"
    if row["arrived_at"] < changed_at:
        yield f"Its first events may be {before}."
    if len(usage.unexplained) or (usage.requests.arrived < to_microseconds(changed_at)).any():
        yield f"Holders that were admitted {before} are not named."


def _why_no_end(connection: sa.Connection, row: Story, until: datetime, is_silent: bool) -> str:
    fate = sa.select(epochs.c.sealed, has_successor(epochs)).where(epochs.c.epoch == row["epoch"])
    is_sealed, is_succeeded = connection.execute(fate).one()
    if is_sealed:
        return "Its node has shut down, and its end is in a gap or in a segment that is missing."
    ends = f"The record of its node ends at {until:%Y-%m-%d %H:%M:%S} UTC, without its end."
    if is_succeeded:
        return f"{ends} The node stopped without warning, and another has taken its place."
    if row["outcome"] == LOST:
        return f"{ends} Only other nodes were heard in the hour after, so it is taken to have died."
    if is_silent:
        return f"{ends} Since then the node has died, hangs, or cannot ship its audit."
    return f"{ends} It still runs, or the node died, or the rest was not shipped."


def _caveats(connection: sa.Connection, row: Story, until: datetime) -> list[str]:
    counts = (sa.func.sum(segments.c[name]) for name in ("lost_entries", "fallback_decisions"))
    came_at = row["resumed_at"] or row["arrived_at"]
    query = sa.select(*counts).where(
        segments.c.opened_at.between(came_at - _SEGMENT_SPAN, until),
        segments.c.closed_at >= came_at,
        segments.c.epoch == row["epoch"],
    )
    lost, fallback = tuple[Any, ...](connection.execute(query).one())
    notes = []
    if not row["spent_ns"] and row["ended_at"] != row["arrived_at"]:
        notes.append("The split comes from its events, so the time that it ran is not divided.")
    if lost:
        gap = counted(int(lost), "entry", "entries")
        notes.append(f"The audit has a gap of {gap} in its lifetime, so events may be missing.")
    if fallback:
        made = counted(int(fallback), "decision")
        notes.append(f"Around this time the node made {made} itself, as no scheduler answered.")
    return notes
