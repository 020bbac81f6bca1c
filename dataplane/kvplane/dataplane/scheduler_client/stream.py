"""One call to one replica, which answers questions in order until its first fault.

A thread reads and checks the replies, so that they are ready when the asker turns to them.
"""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from kvplane.common.errors import MalformedError
from kvplane.contract.settings import PolicySettings
from kvplane.dataplane.scheduler_client.replicas import Replica
from kvplane.v1.scheduler_pb2_grpc import SchedulerStub

Question = TypeVar("Question")
Reply = TypeVar("Reply")

_GONE = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED


class Stream(ABC, Generic[Question, Reply]):
    rpc: str  # the name of the scheduler's method

    def __init__(self, replica: Replica, channel: grpc.Channel, failed: threading.Event) -> None:
        """The stream takes over the channel, and sets `failed` at its fault."""
        self.replica = replica
        self.fault: str | None = None
        self.costly = False  # whether the fault kept the asker waiting, or is likely to recur
        self._channel = channel
        self._failed = failed
        self._outgoing: SimpleQueue[Message | None] = SimpleQueue()
        self._unanswered: deque[tuple[Question, Callable[[Reply | None], None]]] = deque()
        self._call = getattr(SchedulerStub(channel), self.rpc)(self._feed())
        threading.Thread(target=self._read, name=self.rpc, daemon=True).start()

    @abstractmethod
    def greet(self, timeout_s: float) -> PolicySettings | None:
        """Ask an empty question, and return the scheduler's settings. None at a fault."""

    @abstractmethod
    def _decode(self, question: Question, message: Any) -> Reply:
        """Raise MalformedError for a reply that is unsafe."""

    def close(self) -> None:
        self._outgoing.put(None)
        self._channel.close()

    def _send(
        self, question: Question, message: Message, deliver: Callable[[Reply | None], None]
    ) -> None:
        """The reading thread delivers the reply, or None if the call ends first."""
        self._unanswered.append((question, deliver))
        self._outgoing.put(message)

    def _time_out(self, timeout_s: float) -> None:
        self._fail(f"no answer within {timeout_s:g} s", costly=True)

    def _fail(self, fault: str, *, costly: bool) -> None:
        if self.fault is None:
            self.costly = costly
            self.fault = fault
            self._failed.set()

    def _feed(self) -> Iterator[Message]:
        return iter(self._outgoing.get, None)

    def _read(self) -> None:
        try:
            for message in self._call:
                self._deliver(message)
            self._fail("it ended the stream", costly=False)
        except MalformedError as error:
            self._fail(str(error), costly=True)
        except grpc.RpcError as error:
            fault = f"{error.code().name}: {error.details()}"
            if error.code() is grpc.StatusCode.UNIMPLEMENTED:
                fault = f"it is no scheduler, or its release has no {self.rpc}. Upgrade it"
            self._fail(fault, costly=error.code() not in _GONE)
        while self._unanswered:
            (_, deliver) = self._unanswered.popleft()
            deliver(None)

    def _deliver(self, message: Message) -> None:
        if not self._unanswered:
            raise MalformedError("it sent an answer that nobody asked for")
        (question, deliver) = self._unanswered[0]
        reply = self._decode(question, message)
        self._unanswered.popleft()
        deliver(reply)
