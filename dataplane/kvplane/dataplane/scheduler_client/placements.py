"""Placements from a scheduler replica, or made in process while none gives any.

A request waits for a replica once, for the timeout at most. Lookups and connecting are a background
thread's, which hands over a replica only after it has answered in time.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import grpc

from kvplane.common.errors import MalformedError
from kvplane.contract import fleet_wire
from kvplane.contract.choice import placement_fault
from kvplane.contract.fleet import FleetSnapshot, Placement
from kvplane.contract.settings import PolicySettings, ServiceClass
from kvplane.dataplane.scheduler_client.replicas import CONNECT_TIMEOUT_S, Replica, Replicas
from kvplane.v1 import placement_pb2, scheduler_pb2_grpc

log = logging.getLogger(__name__)

Place = Callable[[FleetSnapshot, PolicySettings], Placement]

_ROUND_S = 0.25
_CALLS_AT_ONCE = 4  # so that an arrival does not wait for a question about moves
_GREETING = fleet_wire.decode_snapshot(placement_pb2.FleetSnapshot())


@dataclass(frozen=True, eq=False, kw_only=True)
class Placed:
    snapshot: FleetSnapshot
    placement: Placement
    fallback: bool
    asked_ns: int
    latency_ns: int


class Assigned(NamedTuple):
    """A router has given a request to the node of this row."""

    placed: Placed
    row: int
    id: str
    attempt: int
    verdict: str  # placed, resumed or moved
    at_ns: int


class _Link:
    def __init__(self, replica: Replica, channel: grpc.Channel) -> None:
        self.replica = replica
        self.channel = channel
        self.fault: str | None = None
        self.costly = False  # the fault kept a request waiting, or would do so again
        self._stub = scheduler_pb2_grpc.SchedulerStub(channel)

    def ask(self, snapshot: FleetSnapshot, asked_ns: int, timeout_s: float) -> Placement | None:
        """None means that there is a `fault`."""
        try:
            answer = self._stub.Place(fleet_wire.encode_snapshot(snapshot, asked_ns), timeout_s)
            placement = fleet_wire.decode_placement(answer, snapshot)
            if fault := placement_fault(snapshot, placement):
                raise MalformedError(f"its placement is unsafe: {fault}")
        except grpc.RpcError as error:
            self.costly = error.code() != grpc.StatusCode.UNAVAILABLE
            self.fault = error.details() or error.code().name
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                self.fault = "it is of a release that places no requests. Upgrade it"
        except (MalformedError, ValueError) as error:  # the second if the channel was just closed
            self.costly = True
            self.fault = str(error)
        else:
            return placement
        return None


class Placements:
    def __init__(self, place: Place, replicas: Replicas, timeout_s: float) -> None:
        self._place = place
        self._replicas = replicas
        self._timeout_s = timeout_s
        self._settings = PolicySettings()  # as last seen
        self._link: _Link | None = None  # only the keeper changes it
        self._calls = ThreadPoolExecutor(_CALLS_AT_ONCE, "place")
        self._warned: set[Replica] = set()
        self._wake = threading.Event()
        self._closed = False
        self._keeper = threading.Thread(target=self._keep_connected, name="placer", daemon=True)
        self._keeper.start()

    @property
    def address(self) -> str | None:
        """Of the replica that places now."""
        link = self._link
        return link.replica.address if link and not link.fault else None

    async def place(self, snapshot: FleetSnapshot, classes: tuple[ServiceClass, ...]) -> Placed:
        """The fallback goes by `classes`, which nodes know even if no scheduler has been heard."""
        asked_ns = time.monotonic_ns()
        link = self._link
        placement = None
        if link and not link.fault:
            call = self._calls.submit(link.ask, snapshot, asked_ns, self._timeout_s)
            placement = await asyncio.wrap_future(call)
            if placement:
                self._settings = placement.policy
            else:
                self._wake.set()
        return Placed(
            snapshot=snapshot,
            placement=placement or self._place(snapshot, replace(self._settings, classes=classes)),
            fallback=placement is None,
            asked_ns=asked_ns,
            latency_ns=time.monotonic_ns() - asked_ns,
        )

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._calls.shutdown(wait=False)

    def _keep_connected(self) -> None:
        while not self._closed:
            self._wake.clear()
            link = self._link
            if link and link.fault:
                self._link = None
                self._give_up(link, costly=link.costly)
            self._move_to_the_best()
            self._wake.wait(_ROUND_S)
        if self._link:
            self._link.channel.close()

    def _move_to_the_best(self) -> None:
        for replica in self._replicas.ranked():
            in_use = self._link is not None and self._link.replica == replica
            if in_use or self._closed or self._replicas.rest_left_s(replica):
                return
            if self._move_to(replica):
                return

    def _move_to(self, replica: Replica) -> bool:
        link = _Link(replica, self._replicas.channel(replica))
        # The second greeting keeps out a link so slow that every placement would time out on it.
        trial_s = min(self._timeout_s, CONNECT_TIMEOUT_S)
        answer = link.ask(_GREETING, 0, CONNECT_TIMEOUT_S) and link.ask(_GREETING, 0, trial_s)
        if answer is None:
            self._give_up(link, costly=False)
            return False
        self._settings = answer.policy
        self._warned.discard(replica)
        former = self._link
        self._link = link
        if former:  # a request may be waiting on it
            closing = threading.Timer(self._timeout_s + _ROUND_S, former.channel.close)
            closing.daemon = True
            closing.start()
        log.info("The scheduler at %s places requests", replica.address)
        return True

    def _give_up(self, link: _Link, *, costly: bool) -> None:
        self._replicas.rest(link.replica, costly=costly)
        link.channel.close()
        if link.replica not in self._warned:
            self._warned.add(link.replica)
            meanwhile = "" if self._link else ". Placing in process until a scheduler answers"
            told = "No placements from the scheduler at %s: %s%s"
            log.warning(told, link.replica.address, link.fault, meanwhile)
