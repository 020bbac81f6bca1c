"""The rows that a segment stands for. They are a pure function of its bytes."""

import json
import zlib
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
import sqlalchemy as sa

from kvplane.common.errors import MalformedError
from kvplane.contract.choice import Choice
from kvplane.contract.plan import Outlook, Reason, Verdict
from kvplane.contract.record.segment import Segment
from kvplane.controlplane.audit.store.tables import (
    PEAKS,
    UNFINISHED,
    deliveries,
    events,
    placements,
    requests,
)
from kvplane.v1 import record_pb2

Row = dict[str, Any]

_1970 = datetime.fromtimestamp(0, UTC)
_CANONICAL = msgspec.msgpack.Encoder(order="sorted")


class Projection:
    def __init__(self, segment: Segment, payload: bytes) -> None:
        try:
            self.rows = _rows(segment)
            final = sum(is_final(row) for rows in self.rows.values() for row in rows)
            self.segment = _checked(_segment_row(segment, payload) | {"final_rows": final})
        except (ValueError, OverflowError) as error:
            raise MalformedError(f"the segment holds an impossible value: {error}") from None
        self.epoch: Row = {
            "epoch": segment.header.epoch,
            "node": segment.header.node,
            "format": segment.header.format,
            "started_at": self.segment["opened_at"],
            "last_at": self.segment["closed_at"],
            "sealed": bool(segment.entries) and segment.entries[-1].seal,
            "segments": segment.header.sequence + 1,
            "head": segment.hash,
        }
        """The epoch's row, if this were its only segment."""


def is_final(row: Mapping[str, Any]) -> bool:
    """Whether no later segment will replace the row."""
    return row.get("outcome") != UNFINISHED


def checksum(row: Mapping[str, Any]) -> int:
    """Empty cells do not count, so a later revision may add columns. Nor does a first attempt."""
    cells = {name: cell for name, cell in row.items() if cell is not None and name != "checksum"}
    if cells.get("attempt") == 0:
        del cells["attempt"]
    return zlib.crc32(_CANONICAL.encode(cells))


def entry_ns(entry: record_pb2.Entry) -> int:
    """The latest time that an entry tells of, or 0."""
    times = [entry.step.started_ns + entry.step.duration_ns]
    times += (max(r.arrived_ns, r.resumed_ns, r.ended_ns) for r in (*entry.arrivals, *entry.ends))
    times += (each.at_ns for each in entry.placing.assignments)
    return max(times)


def utc(header: record_pb2.Header, monotonic_ns: int) -> datetime:
    return _1970 + timedelta(microseconds=(monotonic_ns + header.utc_offset_ns) // 1000)


def _checked(row: Row) -> Row:
    row["checksum"] = checksum(row)
    return row


def _rows(segment: Segment) -> dict[sa.Table, list[Row]]:
    header = segment.header
    entries = segment.entries
    # An attempt that arrives and ends in one segment has one row, as it last stood.
    records = {(r.id, r.attempt): r for entry in entries for r in (*entry.arrivals, *entry.ends)}
    late = [entry.delivery for entry in entries if entry.HasField("delivery")]
    rows = {
        requests: [_request_row(header, record) for record in records.values()],
        events: [_event_row(header, change) for entry in entries for change in entry.changes],
        deliveries: [{"request_id": each.request, "lag_ns": each.lag_ns} for each in late],
        placements: list(_placement_rows(segment)),
    }
    source = {"epoch": header.epoch, "sequence": header.sequence}
    return {table: [_checked(row | source) for row in rows[table]] for table in rows}


def _segment_row(segment: Segment, payload: bytes) -> Row:
    header = segment.header
    entries = segment.entries
    decisions = [entry.decision for entry in entries if entry.HasField("decision")]
    loads = [entry.load for entry in entries if entry.HasField("load")]
    last_ns = next(filter(None, map(entry_ns, reversed(entries))), 0)
    return {
        "node": header.node,
        "epoch": header.epoch,
        "sequence": header.sequence,
        "opened_at": utc(header, header.opened_ns),
        "closed_at": utc(header, max(last_ns, header.opened_ns)),
        "previous_hash": header.previous_hash,
        "hash": segment.hash,
        "decisions": len(decisions),
        "fallback_decisions": sum(decision.fallback for decision in decisions),
        "lost_entries": sum(entry.lost_before for entry in entries),
        **{name: max((getattr(load, name) for load in loads), default=None) for name in PEAKS},
        "payload": payload,
    }


def _request_row(header: record_pb2.Header, record: record_pb2.RequestRecord) -> Row:
    counts = ("output_tokens", "cached_tokens", "recomputed_tokens", "preemptions", "swaps")
    has_first_token = record.HasField("first_token_ns")
    was_admitted = record.HasField("admitted_ns")
    asked_more = record.HasField("asked_priority")
    return {
        "id": record.id,
        "alias": _text(record.alias) or None,
        "node": header.node,
        "model": header.model,
        "revision": header.revision or None,
        "tenant": _text(record.tenant),
        "priority": record.priority,
        "prompt_tokens": record.prompt_tokens,
        "max_tokens": record.max_tokens,
        "arrived_at": utc(header, record.arrived_ns),
        "first_token_at": utc(header, record.first_token_ns) if has_first_token else None,
        "ended_at": utc(header, record.ended_ns) if record.outcome else None,
        "outcome": record.outcome or UNFINISHED,
        "detail": _text(record.detail) or None,
        **{name: getattr(record, name) if record.outcome else None for name in counts},
        "trace_id": record.trace_id or None,
        "asked_priority": record.asked_priority if asked_more else record.priority,
        "service_class": record.service_class or None,
        "admitted_at": utc(header, record.admitted_ns) if was_admitted else None,
        "ttft_ns": record.first_token_ns - record.arrived_ns if has_first_token else None,
        "latency_ns": record.ended_ns - record.arrived_ns if record.outcome else None,
        "spent_ns": json.dumps(dict(record.spent_ns), sort_keys=True) if record.spent_ns else None,
        "neighbour": record.neighbour or None,
        "attempt": record.attempt,
        "resumed_at": utc(header, record.resumed_ns) if record.HasField("resumed_ns") else None,
        "earlier_tokens": record.earlier_tokens if record.attempt else None,
    }


def _placement_rows(segment: Segment) -> Iterator[Row]:
    for placing, snapshot, placement in segment.placings():
        for each in placing.assignments:
            verdict = record_pb2.Assignment.Verdict.Name(each.verdict)
            yield {
                "request_id": each.request,
                "attempt": each.attempt,
                "at": utc(segment.header, each.at_ns),
                "verdict": verdict.removeprefix("VERDICT_").lower(),
                **Choice.of(snapshot, placement, each.row)._asdict(),
                "router": segment.header.node,
                "fallback": placing.fallback,
            }


def _text(given: str) -> str:
    """PostgreSQL refuses NUL, and one caller's text must not cost a whole segment."""
    return given.replace("\0", "\N{REPLACEMENT CHARACTER}")


def _event_row(header: record_pb2.Header, change: record_pb2.Change) -> Row:
    verdict = Verdict(change.verdict)
    deferred = verdict is Verdict.DEFERRED
    proven = bool(change.needed)
    return {
        "request_id": change.request,
        "attempt": change.attempt,
        "step": change.step,
        "at": utc(header, change.at_ns),
        "verdict": verdict.name.lower(),
        "reason": Reason(change.reason).name.lower() if deferred else None,
        "tokens": None if deferred else change.tokens,
        "beneficiary": change.other if verdict is Verdict.PREEMPTED else None,
        "kv": ("swapped" if change.swap else "dropped") if verdict is Verdict.PREEMPTED else None,
        "waits_for": (change.other or None) if deferred else None,
        "outlook": Outlook(change.outlook).name.lower() if change.outlook else None,
        "needed": change.needed if proven else None,
        "available": change.available if proven else None,
        "coalesced": change.coalesced,
    }
