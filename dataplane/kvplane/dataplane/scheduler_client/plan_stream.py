"""One `Decide` call to one replica. After its first fault it gives no more plans."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

import grpc

from kvplane.common.errors import MalformedError
from kvplane.contract import wire
from kvplane.contract.safety import safety_fault
from kvplane.contract.snapshot import Snapshot
from kvplane.dataplane.scheduler_client.decider import Answer, Pending
from kvplane.dataplane.scheduler_client.replicas import Replica
from kvplane.v1 import decision_pb2, scheduler_pb2_grpc

Item = TypeVar("Item")


class PlanStream:
    """A thread reads and checks the plans, so that they are ready when the asker turns to them."""

    def __init__(self, replica: Replica, channel: grpc.Channel, failed: threading.Event) -> None:
        """The stream takes over the channel, and sets `failed` at its fault."""
        self.replica = replica
        self.fault: str | None = None
        self.costly = False  # whether the fault kept the asker waiting, or is likely to recur
        self._channel = channel
        self._failed = failed
        self._outgoing: SimpleQueue[decision_pb2.Snapshot | None] = SimpleQueue()
        self._leaving: SimpleQueue[None] = SimpleQueue()
        self._unanswered: deque[tuple[Snapshot, SimpleQueue[Answer | None]]] = deque()
        self._call = scheduler_pb2_grpc.SchedulerStub(channel).Decide(self._feed())
        threading.Thread(target=self._read, name="plans", daemon=True).start()

    def ask(self, snapshot: Snapshot, timeout_s: float) -> Pending:
        """Send a snapshot. The result waits for its safe plan, or gives None at a fault."""
        answer: SimpleQueue[Answer | None] = SimpleQueue()
        self._unanswered.append((snapshot, answer))
        self._outgoing.put(wire.encode_snapshot(snapshot))
        # gRPC sends from a thread of its own, which would wait for as long as we kept the GIL.
        self._take(self._leaving, timeout_s)
        return partial(self._take, answer, timeout_s)

    def close(self) -> None:
        self._outgoing.put(None)
        self._channel.close()

    def _take(
        self, queue: SimpleQueue[Item], timeout_s: float, until_ns: int | None = None
    ) -> Item | None:
        if until_ns is not None:  # the asker has other work then, and that is no fault
            timeout_s = max(0, until_ns - time.monotonic_ns()) / 1e9
        try:
            return queue.get(not self.fault, timeout_s)
        except Empty:
            if until_ns is None:
                self._fail(f"no answer within {timeout_s:g} s", costly=True)
            return None

    def _fail(self, fault: str, *, costly: bool) -> None:
        if self.fault is None:
            self.costly = costly
            self.fault = fault
            self._failed.set()

    def _feed(self) -> Iterator[decision_pb2.Snapshot]:
        for message in iter(self._outgoing.get, None):
            self._leaving.put(None)
            yield message

    def _read(self) -> None:
        try:
            for message in self._call:
                self._deliver(message)
            self._fail("it ended the stream", costly=False)
        except MalformedError as error:
            self._fail(str(error), costly=True)
        except grpc.RpcError as error:
            gone = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
            self._fail(f"{error.code().name}: {error.details()}", costly=not gone)
        self._leaving.put(None)
        while self._unanswered:
            self._unanswered.popleft()[1].put(None)

    def _deliver(self, message: decision_pb2.Plan) -> None:
        if not self._unanswered:
            raise MalformedError("it sent a plan that nobody asked for")
        (snapshot, answer) = self._unanswered[0]
        if message.state_blocks != snapshot.footprint.state_blocks:
            raise MalformedError("its release does not count recurrent state. Upgrade it")
        plan = wire.decode_plan(message)
        if unsafe := safety_fault(snapshot, plan):
            raise MalformedError(f"its plan is unsafe: {unsafe}")
        self._unanswered.popleft()
        answer.put(Answer(plan, came_ns=time.monotonic_ns()))
