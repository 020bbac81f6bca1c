"""`decide` and `place`, with a span for the sampled calls, as a child of the caller's span."""

import time

import numpy as np
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, set_span_in_context

from kvplane.common import tracing
from kvplane.contract.choice import is_notable
from kvplane.contract.fleet import FleetSnapshot, Placement
from kvplane.contract.plan import Plan, Verdict
from kvplane.contract.settings import PolicySettings
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.placement import place
from kvplane.controlplane.plugins.deciding import decide


class TracedPolicy:
    def __init__(self, settings: PolicySettings) -> None:
        self._settings = settings
        self._tracing = tracing.from_environment("kvplane-scheduler")

    def decide(self, snapshot: Snapshot) -> Plan:
        began_ns = time.time_ns()
        plan = decide(snapshot, self._settings)
        if self._tracing is None or not len(snapshot):  # an empty one is a node's greeting
            return plan
        evicts = bool(np.count_nonzero(plan.rows.verdict == Verdict.PREEMPTED.value))
        parent = self._tracing.decision(snapshot.step, snapshot.now_ns, evicts)
        if parent:
            attributes: dict[str, str | int] = {
                "kvplane.step": snapshot.step,
                "kvplane.policy": self._settings.scheduling_policy,
                "kvplane.policy_version": plan.policy_version,
                "kvplane.requests": len(snapshot),
                "kvplane.free_blocks": snapshot.free_blocks,
                "kvplane.lease": plan.lease,
            }
            _span(self._tracing, "decide", parent, attributes, began_ns)
        return plan

    def place(self, snapshot: FleetSnapshot, asked_ns: int) -> Placement:
        began_ns = time.time_ns()
        placement = place(snapshot, self._settings)
        # A router makes no span for a placement that changes nothing.
        if self._tracing is None or (placement.rows.node == snapshot.requests.source).all():
            return placement
        if parent := self._tracing.placement(asked_ns, is_notable(snapshot, placement)):
            attributes: dict[str, str | int] = {
                "kvplane.placement_version": placement.version,
                "kvplane.requests": len(snapshot),
                "kvplane.candidates": len(snapshot.candidates.node),
            }
            _span(self._tracing, "place", parent, attributes, began_ns)
        return placement

    def close(self) -> None:
        if self._tracing:
            self._tracing.close()


def _span(
    traces: tracing.Tracing,
    name: str,
    parent: SpanContext,
    attributes: dict[str, str | int],
    began_ns: int,
) -> None:
    context = set_span_in_context(NonRecordingSpan(parent))
    traces.tracer.start_span(name, context, SpanKind.SERVER, attributes, start_time=began_ns).end()
