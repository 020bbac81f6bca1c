"""One request's story. It reads no payload, so it is quick, and outlives the segments."""

from collections import Counter
from datetime import datetime, timedelta
from typing import Annotated, Any

import msgspec
import sqlalchemy as sa

from kvplane.common.errors import UserError
from kvplane.common.words import counted
from kvplane.controlplane.audit.query import wording
from kvplane.controlplane.audit.query.lookup import find
from kvplane.controlplane.audit.store.cells import DamagedError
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
Event = dict[str, Any]
_Nanoseconds = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]

_NS_PER_S = 10**9
_SEGMENT_SPAN = timedelta(seconds=2)
_MOST_NAMED = 3


def stories(database: Database, name: str) -> list[Story]:
    """The requests of this response, caller's id or trace, oldest first."""
    with database.transaction() as connection:
        rows = find(connection, name)
        if rows:
            return [_story(connection, dict(row)) for row in rows]
    raise UserError(
        f"The audit in {database} has no request {name!r}. Check the id and --db. A request "
        "appears about a second after it arrives, and stays for --audit-request-retention."
    )


def _story(connection: sa.Connection, row: Story) -> Story:
    epoch = connection.execute(sa.select(epochs).filter_by(epoch=row["epoch"])).first()
    until = row["ended_at"] or max(row["arrived_at"], epoch.last_at if epoch else row["arrived_at"])
    hidden = (*BOOKKEEPING, "spent_ns", "latency_ns", "ttft_ns")
    story = {name: cell for name, cell in row.items() if name not in hidden}
    story["events"] = _events(connection, row["id"])
    stretches = _stretches(story, until)
    spent = _spent(row["spent_ns"])
    if not spent:
        for event, ended in stretches:
            spent[_part(event)] += (ended - event["at"]) // timedelta(microseconds=1) * 1000
    lag = sa.select(deliveries.c.lag_ns).filter_by(request_id=row["id"])
    spent["slow_reader"] = connection.scalar(lag) or 0
    story["ttft_s"] = row["ttft_ns"] and row["ttft_ns"] / _NS_PER_S
    story["latency_s"] = spent.total() / _NS_PER_S
    story["split"] = [
        {"part": part, "seconds": ns / _NS_PER_S, "text": wording.part(part)}
        for part, ns in spent.most_common()
        if ns
    ]
    victims = sa.select(events.c.request_id).filter_by(beneficiary=row["id"]).order_by("step")
    story["evicted"] = list(dict.fromkeys(connection.scalars(victims)))
    story["answer"] = wording.answer(story, _others(connection, story, stretches))
    story["notes"] = _ahead(connection, story, stretches) + _caveats(connection, row, until)
    if epoch and row["sequence"] is not None and row["sequence"] < epoch.pruned:
        story["notes"].append("Its segments are pruned, so its steps cannot be replayed.")
    elif advice := wording.advice(story):
        story["notes"].append(advice)
    return story


def _spent(cell: str | None) -> Counter[str]:
    try:
        return Counter(msgspec.json.decode(cell or "{}", type=dict[str, _Nanoseconds]))
    except msgspec.MsgspecError:
        raise DamagedError(cell, "a split of the latency") from None


def _events(connection: sa.Connection, request_id: str) -> list[Event]:
    shown = [c for c in events.c if c.name not in (*BOOKKEEPING, "request_id", "epoch")]
    query = sa.select(*shown).where(events.c.request_id == request_id).order_by(events.c.step)
    rows = connection.execute(query).mappings()
    found = [{name: value for name, value in row.items() if value is not None} for row in rows]
    return [event | {"text": wording.event(event)} for event in found]


def _stretches(story: Story, until: datetime) -> list[tuple[Event, datetime]]:
    """The arrival and each event, with the time at which the next one came."""
    starts = [{"at": story["arrived_at"], "verdict": "intake"}, *story["events"]]
    return list(zip(starts, [*(event["at"] for event in starts[1:]), until], strict=True))


def _part(event: Event) -> str:
    name: str = event.get("reason") or event["verdict"]
    return "running" if name == "granted" else name


def _longest(
    stretches: list[tuple[Event, datetime]], *reasons: str
) -> tuple[Event, datetime] | None:
    waits = (stretch for stretch in stretches if stretch[0].get("reason") in reasons)
    return max(waits, key=lambda stretch: stretch[1] - stretch[0]["at"], default=None)


def _others(
    connection: sa.Connection, story: Story, stretches: list[tuple[Event, datetime]]
) -> wording.Others:
    evictors = dict.fromkeys(e["beneficiary"] for e in story["events"] if "beneficiary" in e)
    named = [_named(connection, evictor) for evictor in list(evictors)[:_MOST_NAMED]]
    if len(evictors) > _MOST_NAMED:
        named[-1] += f" and {len(evictors) - _MOST_NAMED} more"
    ahead = ""
    lacked = ""
    if behind := _longest(stretches, "behind"):
        ahead = behind[0].get("waits_for", "")
        then = sa.select(events.c.reason).filter_by(request_id=ahead)
        then = then.where(events.c.at < behind[1], events.c.verdict == "deferred")
        lacked = connection.scalar(then.order_by(events.c.step.desc()).limit(1)) or ""
    return wording.Others(evictors=named, ahead=ahead, lacked=lacked)


def _named(connection: sa.Connection, request_id: str) -> str:
    priority = connection.scalar(sa.select(requests.c.priority).filter_by(id=request_id))
    return request_id if priority is None else f"{request_id} (priority {priority})"


def _ahead(
    connection: sa.Connection, story: Story, stretches: list[tuple[Event, datetime]]
) -> list[str]:
    """Who had the room that it waited for."""
    wait = _longest(stretches, "no_blocks", "no_slot", "behind", "beyond_window")
    if not wait:
        return []
    tokens = (requests.c.prompt_tokens + requests.c.output_tokens).label("tokens")
    query = sa.select(requests.c.id, requests.c.tenant, tokens, sa.func.count().over().label("all"))
    query = query.where(
        requests.c.ended_at.between(wait[0]["at"], wait[1]),
        # As a sum it is no use to an index, so the narrow one on the time is taken.
        requests.c.epoch + "" == story["epoch"],
        requests.c.id != story["id"],
        requests.c.output_tokens > 0,
    )
    rows = connection.execute(query.order_by(tokens.desc()).limit(_MOST_NAMED)).all()
    if not rows:
        return []
    largest = ", ".join(f"{r.id} (tenant {r.tenant}, {counted(r.tokens, 'token')})" for r in rows)
    more = f" and {rows[0].all - len(rows):,} smaller" if rows[0].all > len(rows) else ""
    return [f"During its longest wait, these held KV and finished: {largest}{more}."]


def _caveats(connection: sa.Connection, row: Story, until: datetime) -> list[str]:
    counts = (sa.func.sum(segments.c[name]) for name in ("lost_entries", "fallback_decisions"))
    query = sa.select(*counts).where(
        segments.c.opened_at.between(row["arrived_at"] - _SEGMENT_SPAN, until),
        segments.c.closed_at >= row["arrived_at"],
        segments.c.epoch == row["epoch"],
    )
    lost, fallback = tuple[Any, ...](connection.execute(query).one())
    notes = []
    if row["outcome"] == UNFINISHED:
        notes.append(
            f"The record of its node ends at {until:%Y-%m-%d %H:%M:%S} UTC, without its end. "
            "It still runs, or the node died, or the rest was not shipped."
        )
    if not row["spent_ns"] and row["ended_at"] != row["arrived_at"]:
        notes.append("The split comes from its events, so the time that it ran is not divided.")
    if lost:
        gap = counted(int(lost), "entry", "entries")
        notes.append(f"The audit has a gap of {gap} in its lifetime, so events may be missing.")
    if fallback:
        made = counted(int(fallback), "decision")
        notes.append(f"Around this time the node made {made} itself, as no scheduler answered.")
    return notes
