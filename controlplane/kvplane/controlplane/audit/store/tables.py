"""The audit's tables as the newest revision leaves them. docs/audit.md describes each column."""

import sqlalchemy as sa
from sqlalchemy import Column

from kvplane.controlplane.audit.store.cells import BigInteger, LargeBinary, Text, UtcTime

UNFINISHED = "unfinished"
BOOKKEEPING = ("sequence", "checksum")
REVISIONS = ("0001", "0002", "0003")

PEAKS = ("running", "waiting", "used_blocks", "kv_blocks")

metadata = sa.MetaData()


def _provenance(table: str) -> list[sa.schema.SchemaItem]:
    """Which segment a row came from, and a check of the row that still works without it."""
    return [
        Column("sequence", BigInteger),
        Column("checksum", BigInteger),
        sa.Index(f"ix_{table}_segment", "epoch", "sequence"),
    ]


def _partial_index(name: str, where: str, *columns: str) -> sa.Index:
    return sa.Index(name, *columns, sqlite_where=sa.text(where), postgresql_where=sa.text(where))


epochs = sa.Table(
    "epochs",
    metadata,
    Column("epoch", Text, primary_key=True),
    Column("node", Text, nullable=False),
    Column("format", BigInteger, nullable=False),
    Column("started_at", UtcTime, nullable=False),
    Column("last_at", UtcTime, nullable=False),
    Column("sealed", sa.Boolean, nullable=False),
    Column("segments", BigInteger, nullable=False),
    Column("head", LargeBinary, nullable=False),
    Column("pruned", BigInteger, nullable=False),
    Column("pruned_head", LargeBinary, nullable=False),
    Column("kept_rows", BigInteger, nullable=False),
)

segments = sa.Table(
    "segments",
    metadata,
    Column("node", Text, primary_key=True),
    Column("epoch", Text, primary_key=True),
    Column("sequence", BigInteger, primary_key=True),
    Column("opened_at", UtcTime, nullable=False),
    Column("previous_hash", LargeBinary, nullable=False),
    Column("hash", LargeBinary, nullable=False),
    Column("decisions", BigInteger, nullable=False),
    Column("fallback_decisions", BigInteger, nullable=False),
    Column("lost_entries", BigInteger, nullable=False),
    Column("payload", LargeBinary, nullable=False),
    Column("closed_at", UtcTime),
    Column("final_rows", BigInteger),
    Column("running", BigInteger),
    Column("waiting", BigInteger),
    Column("used_blocks", BigInteger),
    Column("kv_blocks", BigInteger),
    Column("checksum", BigInteger),
    # It covers a chart of the load, for which SQLite would otherwise read past every payload.
    sa.Index("ix_segments_load", "opened_at", "node", "closed_at", *PEAKS, "lost_entries"),
    _partial_index("ix_segments_unfilled", "checksum IS NULL", "node", "epoch", "sequence"),
)


def _attempt() -> Column[int]:
    """By its default, a scheduler of revision 0002 can go on writing."""
    return Column("attempt", BigInteger, nullable=False, server_default="0")


def _of_a_request(table: str) -> list[sa.schema.SchemaItem]:
    return [
        Column("id", Text, nullable=False),
        Column("alias", Text),
        Column("node", Text, nullable=False),
        Column("epoch", Text, nullable=False),
        Column("model", Text, nullable=False),
        Column("revision", Text),
        Column("tenant", Text, nullable=False),
        Column("priority", BigInteger, nullable=False),
        Column("prompt_tokens", BigInteger, nullable=False),
        Column("max_tokens", BigInteger, nullable=False),
        Column("arrived_at", UtcTime, nullable=False),
        Column("first_token_at", UtcTime),
        Column("ended_at", UtcTime),
        Column("outcome", Text, nullable=False),
        Column("detail", Text),
        Column("output_tokens", BigInteger),
        Column("cached_tokens", BigInteger),
        Column("recomputed_tokens", BigInteger),
        Column("preemptions", BigInteger),
        Column("swaps", BigInteger),
        Column("trace_id", Text),
        Column("asked_priority", BigInteger),
        Column("service_class", Text),
        Column("admitted_at", UtcTime),
        Column("ttft_ns", BigInteger),
        Column("latency_ns", BigInteger),
        Column("spent_ns", Text),
        Column("neighbour", Text),
        *_provenance(table),
        _attempt(),
        Column("resumed_at", UtcTime),
        Column("earlier_tokens", BigInteger),
        sa.Index(f"ix_{table}_ended_at", "ended_at"),
    ]


requests = sa.Table(
    "requests",
    metadata,
    *_of_a_request("requests"),
    sa.PrimaryKeyConstraint("id"),
    *(sa.Index(f"ix_requests_{name}", name) for name in ("alias", "arrived_at", "trace_id")),
)
"""Each request once, as its last attempt on record has it."""

earlier_attempts = sa.Table(
    "earlier_attempts",
    metadata,
    *_of_a_request("earlier_attempts"),
    sa.PrimaryKeyConstraint("id", "attempt"),
)
"""The rows that a later attempt has displaced from `requests`, unchanged."""

events = sa.Table(
    "events",
    metadata,
    Column("request_id", Text, nullable=False),
    Column("step", BigInteger, nullable=False),
    Column("at", UtcTime, nullable=False),
    Column("verdict", Text, nullable=False),
    Column("reason", Text),
    Column("tokens", BigInteger),
    Column("beneficiary", Text),
    Column("kv", Text),
    Column("waits_for", Text),
    Column("outlook", Text),
    Column("needed", BigInteger),
    Column("available", BigInteger),
    Column("coalesced", BigInteger, nullable=False),
    Column("epoch", Text),
    *_provenance("events"),
    _attempt(),
    sa.PrimaryKeyConstraint("request_id", "attempt", "step"),
    _partial_index("ix_events_beneficiary", "beneficiary IS NOT NULL", "beneficiary"),
)

deliveries = sa.Table(
    "deliveries",
    metadata,
    Column("request_id", Text, primary_key=True),
    Column("lag_ns", BigInteger, nullable=False),
    Column("epoch", Text, nullable=False),
    *_provenance("deliveries"),
)

placements = sa.Table(
    "placements",
    metadata,
    Column("request_id", Text, primary_key=True),
    Column("attempt", BigInteger, primary_key=True),
    Column("at", UtcTime, nullable=False),
    Column("verdict", Text, nullable=False),
    Column("node", Text, nullable=False),
    Column("why", Text, nullable=False),
    Column("known_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("expected_ns", BigInteger, nullable=False),
    Column("runner_up", Text),
    Column("runner_up_cached_tokens", BigInteger),
    Column("runner_up_expected_ns", BigInteger),
    Column("router", Text, nullable=False),
    Column("fallback", sa.Boolean, nullable=False),
    Column("epoch", Text, nullable=False),
    *_provenance("placements"),
)

PROJECTED = (requests, events, deliveries, placements)
"""The tables for which a segment has rows."""

DERIVED = (*PROJECTED, earlier_attempts)
"""The tables in which those rows are kept."""

ATTEMPTS = (earlier_attempts, requests)

# SQLite lets the cell be text or a number, which must read as a damaged segment like any other.
PAYLOAD = sa.cast(segments.c.payload, sa.LargeBinary).label("payload")
