"""A scheduler's Prometheus metrics. No label takes its value from a node or a client."""

import hashlib
import socket
from enum import StrEnum

import msgspec
from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from kvplane.common import listening
from kvplane.common.descriptors import Room
from kvplane.common.http import serve_on_a_thread
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.audit.store.tables import DERIVED, segments
from kvplane.controlplane.policy import VERSION

METRICS_CONNECTIONS = 32

_PREFIX = "kvplane:scheduler_"
_SECONDS = [float(f"{step}e{power}") for power in range(-4, 1) for step in (1, 2.5, 5)]


class Result(StrEnum):
    """What became of a segment that a node sent."""

    COMMITTED = "committed"
    DUPLICATE = "duplicate"
    REFUSED = "refused"  # as malformed, so the node sets it aside
    FAILED = "failed"  # the node sends it again


class Metrics:
    def __init__(self, policy: PolicySettings) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(_PREFIX + name, meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"{_PREFIX}{name}", meaning, buckets=_SECONDS, registry=registry)

        in_force = _policy_labels(policy)
        gauge("policy_info", "The policy in force.", *in_force).labels(**in_force).set(1)
        self.nodes = gauge("nodes", "Open Decide streams, one for each node.")
        self.decisions = counter("decisions", "Plans given.")
        self.decision_seconds = seconds("decision_seconds", "From a snapshot to its plan.")
        self.decision_failures = counter("decision_failures", "Snapshots that got no plan.")
        self.placements = counter("placements", "Requests that routers asked a node for.")
        self.placement_seconds = seconds("placement_seconds", "From a Place call to its answer.")
        self.placement_failures = counter("placement_failures", "Place calls with no answer.")

        self.audit_up = gauge("audit_up", "1 while segments can be committed.")
        by_result = counter("segments", "Segments that nodes sent.", "result")
        self.segments = {result: by_result.labels(result) for result in Result}
        self.commit_seconds = seconds("commit_seconds", "From a segment to its commit.")
        self.last_commit = gauge("last_commit_timestamp_seconds", "Since 1970; 0 before any.")
        self.replacements = counter("database_replacements", "Times that the SQLite file went.")

        by_table = counter("pruned_rows", "Rows that retention has deleted.", "table")
        self.pruned = {table.name: by_table.labels(table.name) for table in (segments, *DERIVED)}
        self.prune_failures = counter("prune_failures", "Rounds of pruning that failed.")
        self.last_prune = gauge("last_prune_timestamp_seconds", "Since 1970; 0 before any.")

    def serve(self, listener: socket.socket) -> str:
        """Answer Prometheus on a thread, for as long as the process lives. Return the URL."""

        async def page(_: web.Request) -> web.Response:
            text = generate_latest(self.registry)
            return web.Response(body=text, headers={"content-type": CONTENT_TYPE_LATEST})

        app = web.Application()
        app.router.add_get("/metrics", page)
        serve_on_a_thread(app, listener, Room("metrics", METRICS_CONNECTIONS))
        return f"http://{listening.address(*listener.getsockname()[:2])}/metrics"


def _policy_labels(policy: PolicySettings) -> dict[str, str]:
    """`settings` is a hash of them all, so it also tells replicas apart by classes and weights."""
    labels = {
        "policy": policy.scheduling_policy,
        "version": VERSION,
        "package": policy.package,
        "fair_shares": policy.fair_shares,
        "aging_seconds": f"{policy.aging_ns / 1e9:g}",
        "long_prefill_token_threshold": policy.long_prefill_token_threshold,
        "prefill_schedule_interval": policy.prefill_schedule_interval,
        "scheduler_reserve_full_isl": policy.scheduler_reserve_full_isl,
        "max_lease_steps": policy.max_lease_steps,
        "settings": hashlib.sha256(msgspec.json.encode(policy)).hexdigest()[:8],
    }
    return {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in labels.items()
    }
