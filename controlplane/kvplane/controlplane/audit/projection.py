"""The rows that a segment stands for. They are a pure function of its bytes."""

from datetime import UTC, datetime, timedelta
from typing import Any

from kvplane.contract.plan import Outlook, Reason, Verdict
from kvplane.contract.segment import Segment
from kvplane.controlplane.audit.tables import UNFINISHED
from kvplane.v1 import record_pb2

Row = dict[str, Any]

_1970 = datetime.fromtimestamp(0, UTC)


def segment_row(segment: Segment, payload: bytes) -> Row:
    header = segment.header
    decisions = [entry.decision for entry in segment.entries if entry.HasField("decision")]
    return {
        "node": header.node,
        "epoch": header.epoch,
        "sequence": header.sequence,
        "opened_at": _utc(header, header.opened_ns),
        "previous_hash": header.previous_hash,
        "hash": segment.hash,
        "decisions": len(decisions),
        "fallback_decisions": sum(decision.fallback for decision in decisions),
        "lost_entries": sum(entry.lost_before for entry in segment.entries),
        "payload": payload,
    }


def request_rows(segment: Segment) -> list[Row]:
    """A row for each request that arrives or ends in the segment, as it last stood."""
    records = {r.id: r for entry in segment.entries for r in (*entry.arrivals, *entry.ends)}
    return [_request_row(segment.header, record) for record in records.values()]


def event_rows(segment: Segment) -> list[Row]:
    changes = (change for entry in segment.entries for change in entry.changes)
    return [_event_row(segment.header, change) for change in changes]


def _request_row(header: record_pb2.Header, record: record_pb2.RequestRecord) -> Row:
    counts = ("output_tokens", "cached_tokens", "recomputed_tokens", "preemptions", "swaps")
    has_first_token = record.HasField("first_token_ns")
    return {
        "id": record.id,
        "alias": record.alias or None,
        "node": header.node,
        "epoch": header.epoch,
        "model": header.model,
        "revision": header.revision or None,
        "tenant": record.tenant,
        "priority": record.priority,
        "prompt_tokens": record.prompt_tokens,
        "max_tokens": record.max_tokens,
        "arrived_at": _utc(header, record.arrived_ns),
        "first_token_at": _utc(header, record.first_token_ns) if has_first_token else None,
        "ended_at": _utc(header, record.ended_ns) if record.outcome else None,
        "outcome": record.outcome or UNFINISHED,
        "detail": record.detail or None,
        **{name: getattr(record, name) if record.outcome else None for name in counts},
    }


def _event_row(header: record_pb2.Header, change: record_pb2.Change) -> Row:
    verdict = Verdict(change.verdict)
    deferred, proven = verdict is Verdict.DEFERRED, bool(change.needed)
    return {
        "request_id": change.request,
        "step": change.step,
        "at": _utc(header, change.at_ns),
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


def _utc(header: record_pb2.Header, monotonic_ns: int) -> datetime:
    return _1970 + timedelta(microseconds=(monotonic_ns + header.utc_offset_ns) // 1000)
