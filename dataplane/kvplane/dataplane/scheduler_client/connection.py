"""Keeps a stream open to the best replica that answers in time.

All that can take time (lookups, connecting, moving to a better replica) is a background thread's.
So an asker waits for a replica once, for the timeout at most.
"""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from kvplane.contract.settings import PolicySettings
from kvplane.dataplane.scheduler_client.replicas import CONNECT_TIMEOUT_S, Replica, Replicas
from kvplane.dataplane.scheduler_client.stream import Stream

AnyStream = TypeVar("AnyStream", bound=Stream[Any, Any])

_ROUND_S = 0.25


class Connection(Generic[AnyStream]):
    def __init__(
        self,
        kind: type[AnyStream],
        replicas: Replicas,
        timeout_s: float,
        *,
        joining: Callable[[Replica, PolicySettings], None],
        refused: Callable[[str], None],
        lost: Callable[[str], None],
    ) -> None:
        """The thread calls `joining` just before it uses a replica, `refused` with the fault of
        one that it could not use, and `lost` with that of the one in use.
        """
        self.last_fault = f"no address is known for {replicas.names}"
        self._kind = kind
        self._replicas = replicas
        self._timeout_s = timeout_s
        self._joining = joining
        self._refused = refused
        self._lost = lost
        self._stream: AnyStream | None = None  # only the keeper changes it
        self._warned: set[Replica] = set()
        self._wake = threading.Event()
        self._closed = False
        self._keeper = threading.Thread(target=self._keep_connected, name="link", daemon=True)
        self._keeper.start()

    @property
    def stream(self) -> AnyStream | None:
        """None while no replica answers."""
        stream = self._stream
        return stream if stream and not stream.fault else None

    @property
    def address(self) -> str | None:
        stream = self.stream
        return stream.replica.address if stream else None

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._keeper.join(CONNECT_TIMEOUT_S)  # it may be stuck in a lookup

    def _keep_connected(self) -> None:
        while not self._closed:
            self._wake.clear()
            stream = self._stream
            if stream and stream.fault:
                self._stream = None
                self._give_up(stream, costly=stream.costly)
                self._lost(self.last_fault)
            self._move_to_the_best()
            self._wake.wait(_ROUND_S)
        if self._stream:
            self._stream.close()

    def _move_to_the_best(self) -> None:
        for replica in self._replicas.ranked():
            in_use = self._stream is not None and self._stream.replica == replica
            if in_use or self._closed or self._replicas.rest_left_s(replica):
                return
            if self._move_to(replica):
                return

    def _move_to(self, replica: Replica) -> bool:
        stream = self._kind(replica, self._replicas.channel(replica), self._wake)
        # The second greeting keeps out a link so slow that every question would time out on it.
        trial_s = min(self._timeout_s, CONNECT_TIMEOUT_S)
        settings = stream.greet(CONNECT_TIMEOUT_S) and stream.greet(trial_s)
        if settings is None:
            self._give_up(stream, costly=False)
            if replica not in self._warned:
                self._warned.add(replica)
                self._refused(self.last_fault)
            return False
        self._joining(replica, settings)
        self._warned.clear()
        former = self._stream
        self._stream = stream
        if former:  # an asker may be waiting on it
            closing = threading.Timer(self._timeout_s + _ROUND_S, former.close)
            closing.daemon = True
            closing.start()
        return True

    def _give_up(self, stream: AnyStream, *, costly: bool) -> None:
        self.last_fault = f"{stream.replica.address}: {stream.fault}"
        self._replicas.rest(stream.replica, costly=costly)
        stream.close()
