"""Placements from a scheduler replica, or made in process while none gives any."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from kvplane.common.errors import MalformedError
from kvplane.contract import fleet_wire
from kvplane.contract.choice import placement_fault
from kvplane.contract.fleet import FleetSnapshot, Placement
from kvplane.contract.settings import PolicySettings, ServiceClass
from kvplane.dataplane.scheduler_client.connection import Connection
from kvplane.dataplane.scheduler_client.replicas import Replica, Replicas
from kvplane.dataplane.scheduler_client.stream import Stream
from kvplane.v1 import placement_pb2

log = logging.getLogger(__name__)

Place = Callable[[FleetSnapshot, PolicySettings], Placement]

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


class _PlacementStream(Stream[FleetSnapshot, Placement]):
    rpc = "Place"

    async def ask(
        self, snapshot: FleetSnapshot, asked_ns: int, timeout_s: float
    ) -> Placement | None:
        """None means that there is a `fault`."""
        reply = self._begin(snapshot, asked_ns)
        await asyncio.wait([asyncio.wrap_future(reply)], timeout=0 if self.fault else timeout_s)
        return self._result(reply, timeout_s)

    def greet(self, timeout_s: float) -> PolicySettings | None:
        reply = self._begin(_GREETING, 0)
        wait([reply], 0 if self.fault else timeout_s)
        placement = self._result(reply, timeout_s)
        return placement.policy if placement else None

    def _begin(self, snapshot: FleetSnapshot, asked_ns: int) -> Future[Placement | None]:
        reply = Future[Placement | None]()
        self._send(snapshot, fleet_wire.encode_snapshot(snapshot, asked_ns), reply.set_result)
        return reply

    def _result(self, reply: Future[Placement | None], waited_s: float) -> Placement | None:
        if reply.done():
            return reply.result()
        self._time_out(waited_s)
        return None

    def _decode(self, snapshot: FleetSnapshot, message: placement_pb2.Placement) -> Placement:
        placement = fleet_wire.decode_placement(message, snapshot)
        if fault := placement_fault(snapshot, placement):
            raise MalformedError(f"its placement is unsafe: {fault}")
        return placement


class Placements:
    def __init__(self, place: Place, replicas: Replicas, timeout_s: float) -> None:
        self._place = place
        self._timeout_s = timeout_s
        self._settings = PolicySettings()  # as last seen
        self._connection = Connection(
            _PlacementStream,
            replicas,
            timeout_s,
            joining=self._join,
            refused=partial(log.warning, "No placements from the scheduler at %s"),
            lost=partial(log.warning, "Placing in process until a scheduler answers (%s)"),
        )

    @property
    def address(self) -> str | None:
        """Of the replica that places now."""
        return self._connection.address

    async def place(self, snapshot: FleetSnapshot, classes: tuple[ServiceClass, ...]) -> Placed:
        """The fallback goes by `classes`, which nodes know even if no scheduler has been heard."""
        asked_ns = time.monotonic_ns()
        stream = self._connection.stream
        placement = await stream.ask(snapshot, asked_ns, self._timeout_s) if stream else None
        if placement:
            self._settings = placement.policy
        return Placed(
            snapshot=snapshot,
            placement=placement or self._place(snapshot, replace(self._settings, classes=classes)),
            fallback=placement is None,
            asked_ns=asked_ns,
            latency_ns=time.monotonic_ns() - asked_ns,
        )

    def close(self) -> None:
        self._connection.close()

    def _join(self, replica: Replica, settings: PolicySettings) -> None:
        self._settings = settings
        log.info("The scheduler at %s places requests", replica.address)
