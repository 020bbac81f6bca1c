"""The audit as plain objects, each with its `type`."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

import sqlalchemy as sa

from kvplane.contract import fleet
from kvplane.contract.plan import Outlook, Plan, Reason, Verdict
from kvplane.contract.record.drafts import read_drafts
from kvplane.contract.record.segment import Segment
from kvplane.contract.snapshot import TABLES, Snapshot, Table
from kvplane.controlplane.audit.query.counts import counts_of
from kvplane.controlplane.audit.query.outcomes import COLUMNS
from kvplane.controlplane.audit.query.selection import Selection
from kvplane.controlplane.audit.query.sql import of_all_attempts, of_earlier_attempts
from kvplane.controlplane.audit.store.database import Database
from kvplane.controlplane.audit.store.projection import Row, utc
from kvplane.controlplane.audit.store.tables import (
    BOOKKEEPING,
    deliveries,
    events,
    placements,
    requests,
)
from kvplane.v1 import record_pb2

_CODES = {"verdict": Verdict, "reason": Reason, "outlook": Outlook}


def export(database: Database, selection: Selection, heads_only: bool) -> Iterator[Row]:
    with database.transaction() as connection:
        chosen = selection.epochs(connection)
        yield from ({"type": "epoch", **epoch} for epoch in chosen)
        if heads_only:
            return
        yield from _rows(connection, selection)
        for epoch in chosen:
            for segment in selection.segments(connection, epoch):
                yield from _record(segment)


def _rows(connection: sa.Connection, selection: Selection) -> Iterator[Row]:
    for kind, query in _queries(selection):
        for row in connection.execute(query.execution_options(yield_per=1000)).mappings():
            yield {"type": kind, **row}


def _queries(selection: Selection) -> Iterator[tuple[str, sa.Select[*tuple[Any, ...]]]]:
    conditions = selection.of_requests()
    of_requests = _shown(COLUMNS).where(*conditions).order_by("arrived_at")
    yield "request", of_requests
    yield "earlier_attempt", of_earlier_attempts(of_requests)
    if not conditions:
        yield "event", _shown(events.c)
        yield "delivery", _shown(deliveries.c)
        yield "placement", _shown(placements.c)
        return
    for attempts in of_all_attempts(sa.select(*requests.c["id", "attempt"]).where(*conditions)):
        own = sa.tuple_(events.c.request_id, events.c.attempt).in_(attempts)
        yield "event", _shown(events.c).where(own)
    ids = sa.select(requests.c.id).where(*conditions)
    yield "delivery", _shown(deliveries.c).where(deliveries.c.request_id.in_(ids))
    yield "placement", _shown(placements.c).where(placements.c.request_id.in_(ids))


def _shown(columns: Iterable[sa.ColumnElement[Any]]) -> sa.Select[*tuple[Any, ...]]:
    return sa.select(*(column for column in columns if column.name not in BOOKKEEPING))


def _record(segment: Segment) -> Iterator[Row]:
    header = segment.header
    source = {"epoch": header.epoch, "sequence": header.sequence}
    for entry, decided in segment.turns():
        if entry.lost_before:
            yield {"type": "gap", **source, "lost_entries": entry.lost_before}
        yield from (_arrival(arrival, source) for arrival in entry.arrivals)
        step = entry.step  # with no step, every end comes after time 0
        yield from (_end(end, source) for end in entry.ends if end.ended_ns < step.started_ns)
        if entry.HasField("step"):
            line = {"type": "step", **source, "step": step.number}
            line |= {"at": utc(header, step.started_ns), "duration_ns": step.duration_ns}
            line |= {"bridge": step.bridge} if step.bridge else {}
            line |= {"overlapped": True} if step.overlapped else {}
            line |= _drafts_and_encodes(step)
            if decided:
                snapshot, plan = decided
                line |= {"fallback": entry.decision.fallback, "waited_ns": entry.decision.waited_ns}
                line |= {"snapshot": _snapshot(snapshot), "plan": _plan(plan)}
            yield line
        yield from (_end(end, source) for end in entry.ends if end.ended_ns >= step.started_ns)
    for placing, fleet_snapshot, placement in segment.placings():
        yield {
            "type": "place",
            **source,
            "at": utc(header, placing.snapshot.asked_ns),
            "latency_ns": placing.latency_ns,
            "fallback": placing.fallback,
            "assigned": [
                {"id": each.request, "attempt": each.attempt, "row": each.row}
                for each in placing.assignments
            ],
            "snapshot": _fleet_snapshot(fleet_snapshot),
            "placement": {"version": placement.version, **_columns(placement.rows._asdict())},
        }


def _arrival(arrival: record_pb2.RequestRecord, source: Row) -> Row:
    line = {"type": "arrival", **source, **_named(arrival), "prefix_hashes": arrival.prefix_hashes}
    spans = [_fields(span, "start", "length", "image") for span in arrival.images]
    return line | {"images": spans} if spans else line


def _end(end: record_pb2.RequestRecord, source: Row) -> Row:
    counts = counts_of(end) if end.drafted_tokens or end.images else {}
    return {"type": "end", **source, **_named(end), "outcome": end.outcome, **counts}


def _drafts_and_encodes(step: record_pb2.Step) -> Row:
    drafts = read_drafts(step).items()
    cells = {
        "draft_ns": step.draft_ns,
        "encode_ns": step.encode_ns,
        "drafts": [{"number": number, **draft._asdict()} for number, draft in drafts],
        "encodes": [_fields(each, "number", "start", "length") for each in step.encodes],
    }
    return {name: cell for name, cell in cells.items() if cell}


def _fields(message: object, *names: str) -> Row:
    return {name: getattr(message, name) for name in names}


def _named(record: record_pb2.RequestRecord) -> Row:
    attempt = {"attempt": record.attempt} if record.attempt else {}
    return {"id": record.id, **attempt, "number": record.number}


def _snapshot(snapshot: Snapshot) -> Row:
    return {
        "now_ns": snapshot.now_ns,
        "limits": asdict(snapshot.limits) | asdict(snapshot.footprint),
        "free_blocks": snapshot.free_blocks,
        "free_swap_blocks": snapshot.free_swap_blocks,
        "cost": asdict(snapshot.cost),
        **{name: _columns(snapshot.table(name)) for name in TABLES},
    }


def _fleet_snapshot(snapshot: fleet.FleetSnapshot) -> Row:
    tables = snapshot.unknown | {name: snapshot.table(name) for name in fleet.TABLES}
    return {
        "node_names": snapshot.node_names,
        "typical_output": snapshot.typical_output,
        **{name: _columns(table) for name, table in tables.items()},
    }


def _plan(plan: Plan) -> Row:
    rows = _columns(plan.table())
    for name, kind in _CODES.items():
        rows[name] = [kind(code).name.lower() if code else None for code in rows[name]]
    policy = asdict(plan.policy) | {"version": plan.policy_version}
    if not plan.policy.package:
        del policy["package"]  # a built-in policy has none
    return {"lease": plan.lease, "policy": policy, **rows}


def _columns(table: Table) -> Row:
    return {name: column.tolist() for name, column in table.items()}
