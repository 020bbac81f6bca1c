"""Plans from the scheduler service, or made in process while it gives none.

The engine waits for the service once, for the timeout at most. After that it does not wait
again until a background thread has had an answer on a new stream.
"""

import logging
import threading
from queue import Empty, SimpleQueue

import grpc

from kvplane.contract import wire
from kvplane.contract.cost import StepCost
from kvplane.contract.errors import MalformedError
from kvplane.contract.footprint import Footprint
from kvplane.contract.plan import Plan
from kvplane.contract.safety import safety_fault
from kvplane.contract.settings import Limits, PolicySettings
from kvplane.contract.snapshot import Backlog, Requests, Runs, Snapshot, columns
from kvplane.dataplane.engine.decider import Answer, InProcess
from kvplane.v1 import decision_pb2, scheduler_pb2_grpc

log = logging.getLogger(__name__)

_GREETING_TIMEOUT_S = 5.0
_RETRY_S = 0.25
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


def scheduler_channel(address: str) -> grpc.Channel:
    options = [
        *wire.CHANNEL_OPTIONS,
        # gRPC's default back-off grows to two minutes, which would delay the return as long.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.enable_http_proxy", 0),
    ]
    return grpc.insecure_channel(address, options)


class _NoPlanError(Exception):
    pass


class _Stream:
    """One Decide call. A blocking gRPC read cannot time out, so a thread does the reading."""

    def __init__(self, channel: grpc.Channel) -> None:
        self._snapshots: SimpleQueue[decision_pb2.Snapshot | None] = SimpleQueue()
        self._plans: SimpleQueue[decision_pb2.Plan | str] = SimpleQueue()
        stub = scheduler_pb2_grpc.SchedulerStub(channel)
        self._call = stub.Decide(iter(self._snapshots.get, None))
        self._reader = threading.Thread(target=self._read, name="plans", daemon=True)
        self._reader.start()

    @property
    def open(self) -> bool:
        return self._reader.is_alive()

    def ask(self, snapshot: Snapshot, timeout_s: float) -> Plan:
        self._snapshots.put(wire.encode_snapshot(snapshot))
        try:
            answer = self._plans.get(timeout=timeout_s)
            if isinstance(answer, str):
                raise _NoPlanError(answer)
            plan = wire.decode_plan(answer)
        except Empty:
            raise _NoPlanError(f"no answer within {timeout_s:g} s") from None
        except MalformedError as error:
            raise _NoPlanError(str(error)) from None
        if fault := safety_fault(snapshot, plan):
            raise _NoPlanError(f"its plan is unsafe: {fault}")
        return plan

    def close(self) -> None:
        self._call.cancel()
        self._snapshots.put(None)

    def _read(self) -> None:
        try:
            for plan in self._call:
                self._plans.put(plan)
            self._plans.put("it ended the stream")
        except grpc.RpcError as error:
            self._plans.put(f"{error.code().name}: {error.details()}")


class Remote:
    def __init__(self, address: str, timeout_s: float, fallback: InProcess) -> None:
        self._address, self._timeout_s, self._fallback = address, timeout_s, fallback
        self._channel = scheduler_channel(address)
        self._stream: _Stream | None = None
        self._connected, self._closed = threading.Event(), threading.Event()
        self._keeper = threading.Thread(target=self._keep_connected, name="link", daemon=True)
        self._keeper.start()

    @property
    def settings(self) -> PolicySettings:
        return self._fallback.settings

    def wait_until_connected(self, timeout_s: float) -> bool:
        return self._connected.wait(timeout_s)

    def __call__(self, snapshot: Snapshot) -> Answer:
        if (stream := self._stream) is not None:
            try:
                plan = stream.ask(snapshot, self._timeout_s)
            except _NoPlanError as error:
                log.warning(
                    "Deciding in process until the scheduler at %s is back (%s)",
                    self._address,
                    error,
                )
                self._drop(stream)
            else:
                self._fallback.settings = plan.policy
                return Answer(plan)
        return Answer(self._fallback(snapshot).plan, fallback=True)

    def close(self) -> None:
        self._closed.set()
        self._channel.close()
        self._keeper.join()

    def _drop(self, stream: _Stream) -> None:
        if self._stream is stream:
            self._stream = None
            self._connected.clear()
        stream.close()

    def _keep_connected(self) -> None:
        while not self._closed.is_set():
            # A stream that broke while the node was idle is replaced before it costs a decision.
            if (stream := self._stream) is not None and not stream.open:
                self._drop(stream)
            if self._stream is None:
                self._connect()
            self._closed.wait(_RETRY_S)

    def _connect(self) -> None:
        try:
            stream = _Stream(self._channel)
        except ValueError:  # the channel has just been closed
            return
        try:
            policy = stream.ask(_GREETING, _GREETING_TIMEOUT_S).policy
        except _NoPlanError as error:
            log.debug("No scheduler at %s: %s", self._address, error)
            stream.close()
            return
        self._fallback.settings = policy
        self._stream = stream
        self._connected.set()
        log.info("The scheduler at %s decides, by %s", self._address, policy.scheduling_policy)
