"""The router's part of the audit: where it sent each request and why, and the ends that it gave.

A note only joins a queue. A thread encodes and writes it a moment later, so no token waits for it,
and a router that is killed loses that moment's notes.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial

from kvplane.contract import fleet_wire
from kvplane.contract.record.deltas import Deltas
from kvplane.contract.record.segment import FLEET_FORMAT
from kvplane.contract.settings import DEFAULT_CLASSES, ServiceClass
from kvplane.dataplane.audit.request_record import submitted
from kvplane.dataplane.audit.spool import SEGMENT_NS, MakeEntry, SpoolWriter
from kvplane.dataplane.protocol.classes import in_class
from kvplane.dataplane.protocol.messages import Delivered, Ended
from kvplane.dataplane.protocol.submission import Submission
from kvplane.dataplane.router.flight import Flight
from kvplane.dataplane.scheduler_client.placements import Assigned, Placed
from kvplane.v1 import record_pb2 as pb

_PAUSE_S = 0.2


class Recorder:
    def __init__(self, spool: SpoolWriter) -> None:
        self.observers: list[Callable[[Assigned], None]] = []
        self._spool = spool
        self._assigned: deque[Assigned] = deque()
        self._entries: deque[MakeEntry] = deque()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="recorder", daemon=True)
        self._thread.start()

    def note(self, placed: Placed, row: int, flight: Flight, *, moved: bool = False) -> None:
        """The flight goes to the node of this row. Call it before the attempt is counted."""
        has_begun = flight.output or flight.losses
        assigned = Assigned(
            placed=placed,
            row=row,
            id=flight.id,
            attempt=flight.attempts,
            verdict="moved" if moved else "resumed" if has_begun else "placed",
            at_ns=time.monotonic_ns(),
        )
        self._assigned.append(assigned)
        for observer in self.observers:
            observer(assigned)

    def note_end(self, flight: Flight, end: Ended, classes: Sequence[ServiceClass]) -> None:
        """No engine has this end on record, so it counts as one more attempt."""
        classes = classes or DEFAULT_CLASSES  # before any node has been heard
        self._entries.append(partial(_end, in_class(flight.next_attempt, classes), end, classes))

    def note_delivery(self, delivered: Delivered) -> None:
        delivery = pb.Delivery(request=delivered.id, lag_ns=delivered.lag_ns)
        self._entries.append(lambda _: pb.Entry(delivery=delivery))

    def close(self) -> None:
        """Write what is left, and seal the epoch."""
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        spool = self._spool
        spool.require_format(FLEET_FORMAT)
        spool.can_record()
        closed_ns = 0
        while not self._closing.wait(_PAUSE_S):
            self._write()
            if time.monotonic_ns() - closed_ns > SEGMENT_NS:
                spool.close_segment()
                closed_ns = time.monotonic_ns()
        self._write()
        spool.seal()

    def _write(self) -> None:
        by_placement = defaultdict[Placed, list[Assigned]](list)
        for _ in range(len(self._assigned)):
            assigned = self._assigned.popleft()
            by_placement[assigned.placed].append(assigned)
        for assignments in by_placement.values():
            self._spool.write(partial(_placing, assignments))
        for _ in range(len(self._entries)):
            self._spool.write(self._entries.popleft())


def _placing(assignments: list[Assigned], _: Deltas) -> pb.Entry:
    placed = assignments[0].placed
    placing = pb.Placing(
        snapshot=fleet_wire.encode_snapshot(placed.snapshot, placed.asked_ns),
        placement=fleet_wire.encode_placement(placed.placement),
        fallback=placed.fallback,
        latency_ns=placed.latency_ns,
    )
    for each in assignments:
        placing.assignments.add(
            request=each.id,
            attempt=each.attempt,
            row=each.row,
            verdict=pb.Assignment.Verdict.Value(f"VERDICT_{each.verdict.upper()}"),
            at_ns=each.at_ns,
        )
    return pb.Entry(placing=placing)


def _end(
    submission: Submission, end: Ended, classes: Sequence[ServiceClass], _: Deltas
) -> pb.Entry:
    assert end.ended_ns is not None
    spent_ns = dict(submission.prepared_ns)
    rest_ns = end.ended_ns - submission.arrived_ns - sum(spent_ns.values())
    spent_ns["earlier_attempts" if submission.attempt else "no_node"] = max(0, rest_ns)
    record = pb.RequestRecord(
        **submitted(submission, classes),
        outcome=str(end.outcome),
        detail=end.detail,
        admitted_ns=end.admitted_ns,
        first_token_ns=end.first_token_ns,
        ended_ns=end.ended_ns,
        output_tokens=submission.output_tokens,
        cached_tokens=end.cached_tokens,
        spent_ns=spent_ns,
    )
    if submission.attempt:
        record.resumed_ns = end.ended_ns
    return pb.Entry(ends=[record])
