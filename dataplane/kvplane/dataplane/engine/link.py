"""The engine's end of its socket to the front end."""

import contextlib
import selectors
import socket
import sys

from kvplane.dataplane.protocol import messages
from kvplane.dataplane.protocol.messages import Command, Notice, Vocabulary

# A request's images are megabytes, and the socket holds 200 KB. If each step took only that much,
# the commands behind them would wait for seconds. If one took all, the running streams would.
_WAIT_FOR_THE_REST_S = 0.005
_MOST_BYTES_AT_ONCE = 32 << 20


class FrontEndLink:
    def __init__(self, connection: socket.socket) -> None:
        self.closed = False
        self._connection = connection
        self._buffer = bytearray()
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
        received: list[Command] = []
        room = _MOST_BYTES_AT_ONCE
        while not self.closed and room > 0 and (ready := self._selector.select(timeout_s)):
            timeout_s = 0
            data = b""
            if ready[0][0].fileobj is self._rung:
                self._rung.recv(1 << 12)
                continue
            with contextlib.suppress(ConnectionError):
                data = self._connection.recv(1 << 18)
            self._buffer += data
            self.closed = not data
            room -= len(data)
            received += self._take_whole_commands()
            if self._buffer:
                timeout_s = _WAIT_FOR_THE_REST_S
        return received

    def _take_whole_commands(self) -> list[Command]:
        received = []
        start = 0
        while (body := start + messages.LENGTH.size) <= len(self._buffer):
            end = body + messages.LENGTH.unpack_from(self._buffer, start)[0]
            if end > len(self._buffer):
                break
            received.append(messages.commands.decode(memoryview(self._buffer)[body:end]))
            start = end
        del self._buffer[:start]
        return received

    def send(self, notice: Notice) -> None:
        # If the front end is gone, the next `receive` says so.
        with contextlib.suppress(ConnectionError):
            self._connection.sendall(messages.framed(notice))
