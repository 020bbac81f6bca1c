"""The engine's end of its socket to the front end.

A request's images are megabytes, and the socket holds 200 KB. If each step took only that much, the
request and the commands behind it would wait for many steps. If one waited for it all, the running
streams would. So a thread reads the rest of a command that has come in part.
"""

import contextlib
import selectors
import socket
import sys
import threading
from collections import deque

from kvplane.dataplane.protocol import messages
from kvplane.dataplane.protocol.messages import Command, Notice, Vocabulary

_BYTES_AT_ONCE = 1 << 18


class FrontEndLink:
    def __init__(self, connection: socket.socket) -> None:
        self.closed = False
        self._connection = connection
        self._buffer = bytearray()
        self._frames = deque[bytearray]()  # whole commands
        self._selector = selectors.DefaultSelector()
        self._selector.register(connection, selectors.EVENT_READ)
        self._bell, self._rung = socket.socketpair()
        self._bell.setblocking(False)
        self._selector.register(self._rung, selectors.EVENT_READ)

    def wake(self) -> None:
        """From any thread: make `receive` return."""
        with contextlib.suppress(BlockingIOError):
            self._bell.send(b"!")

    def vocabulary(self) -> Vocabulary:
        """Wait for the first command. No other comes until the engine is ready."""
        while not (received := self.receive(timeout_s=None)):
            if self.closed:
                sys.exit(0)
        [first] = received
        assert isinstance(first, Vocabulary)
        return first

    def receive(self, timeout_s: float | None) -> list[Command]:
        """Return the commands that have come, after waiting so long at most for any input."""
        while not self.closed and (ready := self._selector.select(timeout_s)):
            timeout_s = 0
            if ready[0][0].fileobj is self._rung:
                self._rung.recv(1 << 12)
                continue
            self.closed = not self._read(_BYTES_AT_ONCE)
            if self._buffer and not self.closed:
                self._selector.unregister(self._connection)
                threading.Thread(target=self._read_the_rest, name="link", daemon=True).start()
        return [messages.commands.decode(self._frames.popleft()) for _ in range(len(self._frames))]

    def _read_the_rest(self) -> None:
        """The connection and the buffer are this thread's until it registers the connection."""
        # Each read takes all of a command, so it needs the interpreter lock only once.
        while self._buffer and self._read(self._missing_bytes(), socket.MSG_WAITALL):
            self.wake()
            with contextlib.suppress(BlockingIOError):
                self._read(_BYTES_AT_ONCE, socket.MSG_DONTWAIT)
        self.wake()
        self._selector.register(self._connection, selectors.EVENT_READ)

    def _missing_bytes(self) -> int:
        size = messages.LENGTH.size
        if len(self._buffer) >= size:
            size += messages.LENGTH.unpack_from(self._buffer)[0]
        return size - len(self._buffer)

    def _read(self, most_bytes: int, flags: int = 0) -> bool:
        """False if the front end has gone."""
        data = b""
        with contextlib.suppress(ConnectionError):
            data = self._connection.recv(most_bytes, flags)
        self._buffer += data
        while (missing := self._missing_bytes()) <= 0:
            end = len(self._buffer) + missing
            self._frames.append(self._buffer[messages.LENGTH.size : end])
            del self._buffer[:end]
        return bool(data)

    def send(self, notice: Notice) -> None:
        # If the front end is gone, the next `receive` says so.
        with contextlib.suppress(ConnectionError):
            self._connection.sendall(messages.framed(notice))
