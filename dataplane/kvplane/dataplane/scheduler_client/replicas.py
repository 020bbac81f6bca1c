"""The scheduler replicas behind `--scheduler`, in the order in which this node prefers them.

Each node ranks the addresses by a hash of its own (rendezvous hashing). So nodes spread with no
coordinator, a replica that goes moves only its own nodes, and one that comes takes its share.
"""

import hashlib
import logging
import secrets
import socket
import time
from collections.abc import Callable
from typing import NamedTuple

import grpc
import msgspec

from kvplane.common import listening
from kvplane.common.access import Access, open_channel
from kvplane.contract import wire
from kvplane.v1 import scheduler_pb2, scheduler_pb2_grpc

log = logging.getLogger(__name__)

Lookup = Callable[[str], list[str]]
"""Gives a host's IP addresses, or raises OSError."""

CONNECT_TIMEOUT_S = 3.0
_LOOKUP_S = 5.0
_SHORTEST_REST_S = 1.0
_LONGEST_REST_S = 16.0
_FORGIVEN_AFTER_S = 60.0
_RECORD_ATTEMPTS = 3
_OPEN = Access()


class Replica(NamedTuple):
    address: str  # IP:PORT
    host: str  # the name that gave it, for which its certificate must be valid


def scheduler_channel(address: str, access: Access = _OPEN) -> grpc.Channel:
    options = [
        ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
        # Despite its name this bounds the handshake, which a frozen replica never finishes.
        ("grpc.min_reconnect_backoff_ms", int(CONNECT_TIMEOUT_S * 1000)),
        # Or a new channel would inherit a dead connection, or a back-off, from an old one.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
    ]
    return open_channel(address, access, options)


def _system_lookup(host: str) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


class Replicas:
    """A lookup can block, so only a background thread may use this, and only one."""

    def __init__(self, names: str, access: Access = _OPEN, lookup: Lookup = _system_lookup) -> None:
        """`names` is HOST:PORT, or several with commas between them."""
        self.names = names
        self._access = access
        self._lookup = lookup
        self._key = secrets.token_bytes(16)
        self._found: dict[str, list[Replica]] = {name: [] for name in names.split(",")}
        self._next_lookup = 0.0
        self._rests: dict[Replica, tuple[float, float]] = {}  # its end and its length

    def ranked(self) -> list[Replica]:
        """Every known replica, best first. The resting come last, by the end of their rest."""
        if time.monotonic() >= self._next_lookup:
            self._look_up()
        known = {replica for found in self._found.values() for replica in found}
        return sorted(known, key=lambda replica: (self.rest_left_s(replica), self._hash(replica)))

    def rest(self, replica: Replica, *, costly: bool) -> None:
        """Pass over a replica that failed. Each costly failure in a row doubles the rest."""
        now = time.monotonic()
        self._rests = {r: v for r, v in self._rests.items() if now < v[0] + _FORGIVEN_AFTER_S}
        _, last_s = self._rests.get(replica, (now, 0.0))
        length_s = min(max(2 * last_s, _SHORTEST_REST_S), _LONGEST_REST_S) if costly else last_s
        self._rests[replica] = now + (length_s if costly else _SHORTEST_REST_S), length_s

    def rest_left_s(self, replica: Replica) -> float:
        ends, _ = self._rests.get(replica, (0.0, 0.0))
        return max(0.0, ends - time.monotonic())

    def channel(self, replica: Replica) -> grpc.Channel:
        name = self._access.server_name or replica.host
        access = msgspec.structs.replace(self._access, server_name=name)
        return scheduler_channel(replica.address, access)

    def _hash(self, replica: Replica) -> bytes:
        return hashlib.blake2b(replica.address.encode(), key=self._key).digest()

    def _look_up(self) -> None:
        for name in self._found:
            bracketed, _, port = name.rpartition(":")
            host = bracketed.strip("[]")
            try:
                addresses = [listening.address(ip, int(port)) for ip in self._lookup(host)]
            except (OSError, UnicodeError) as error:
                # The replicas that the name gave last may well outlive a fault of DNS.
                log.debug("Cannot look up %s: %s", host, error)
            else:
                self._found[name] = [Replica(address, host) for address in addresses]
        pause_s = _LOOKUP_S if any(self._found.values()) else _SHORTEST_REST_S
        self._next_lookup = time.monotonic() + pause_s


class Recorder:
    """Calls `Record` on the best replica, and on the next if that one fails."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._open: tuple[Replica, grpc.Channel] | None = None

    def record(self, segment: scheduler_pb2.Segment, timeout_s: float) -> scheduler_pb2.Receipt:
        """Raises the last replica's RpcError, or OSError if no replica is known."""
        failure: Exception = OSError(f"no address is known for {self._replicas.names}")
        for replica in self._replicas.ranked()[:_RECORD_ATTEMPTS]:
            try:
                return self._stub(replica).Record(segment, timeout_s)
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.INVALID_ARGUMENT:  # the segment's fault
                    raise
                self._replicas.rest(replica, costly=True)
                self.close()
                failure = error
        raise failure

    def close(self) -> None:
        if self._open is not None:
            self._open[1].close()
            self._open = None

    def _stub(self, replica: Replica) -> scheduler_pb2_grpc.SchedulerStub:
        if self._open is None or self._open[0] != replica:
            self.close()
            self._open = replica, self._replicas.channel(replica)
        return scheduler_pb2_grpc.SchedulerStub(self._open[1])
