"""A node's `Decide` call."""

import threading
import time
from collections.abc import Iterator
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

import grpc
from google.protobuf.message import Message

from kvplane.common.errors import MalformedError
from kvplane.contract import wire
from kvplane.contract.cost import StepCost
from kvplane.contract.footprint import Footprint
from kvplane.contract.safety import safety_fault
from kvplane.contract.settings import Limits, PolicySettings
from kvplane.contract.snapshot import Backlog, Requests, Runs, Snapshot, columns
from kvplane.dataplane.scheduler_client.decider import Answer, Pending
from kvplane.dataplane.scheduler_client.replicas import Replica
from kvplane.dataplane.scheduler_client.stream import Stream
from kvplane.v1 import decision_pb2

Item = TypeVar("Item")

_GREETING = Snapshot(
    step=0,
    now_ns=0,
    limits=Limits(1, 1, 1, 1),
    footprint=Footprint(1),
    free_blocks=1,
    requests=Requests(*columns([], len(Requests._fields))),
    runs=Runs(*columns([], len(Runs._fields))),
    backlog=Backlog(*columns([], len(Backlog._fields))),
    free_swap_blocks=0,
    cost=StepCost(),
)


class PlanStream(Stream[Snapshot, Answer]):
    rpc = "Decide"

    def __init__(self, replica: Replica, channel: grpc.Channel, failed: threading.Event) -> None:
        self._leaving: SimpleQueue[None] = SimpleQueue()
        super().__init__(replica, channel, failed)

    def ask(self, snapshot: Snapshot, timeout_s: float) -> Pending:
        """Send a snapshot. The result waits for its safe plan, or gives None at a fault."""
        answer: SimpleQueue[Answer | None] = SimpleQueue()
        self._send(snapshot, wire.encode_snapshot(snapshot), answer.put)
        # gRPC sends from a thread of its own, which would wait for as long as we kept the GIL.
        self._take(self._leaving, timeout_s)
        return partial(self._take, answer, timeout_s)

    def greet(self, timeout_s: float) -> PolicySettings | None:
        answer = self.ask(_GREETING, timeout_s)()
        return answer.plan.policy if answer else None

    def _decode(self, snapshot: Snapshot, message: decision_pb2.Plan) -> Answer:
        if message.state_blocks != snapshot.footprint.state_blocks:
            raise MalformedError("its release does not count recurrent state. Upgrade it")
        plan = wire.decode_plan(message)
        if unsafe := safety_fault(snapshot, plan):
            raise MalformedError(f"its plan is unsafe: {unsafe}")
        return Answer(plan, came_ns=time.monotonic_ns())

    def _take(
        self, queue: SimpleQueue[Item], timeout_s: float, until_ns: int | None = None
    ) -> Item | None:
        if until_ns is not None:  # the asker has other work then, and that is no fault
            timeout_s = max(0, until_ns - time.monotonic_ns()) / 1e9
        try:
            return queue.get(not self.fault, timeout_s)
        except Empty:
            if until_ns is None:
                self._time_out(timeout_s)
            return None

    def _feed(self) -> Iterator[Message]:
        for message in super()._feed():
            self._leaving.put(None)
            yield message

    def _read(self) -> None:
        super()._read()
        self._leaving.put(None)
