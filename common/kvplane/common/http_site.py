"""An HTTP port that never holds more connections than its `Room`, and resets no client for that.

- A request beyond the room's `busiest` gets a 429, unless it is a probe.
- While more than that many are open, each response closes its connection.
- When the room is full, new clients wait in the kernel's backlog, and idle ones make way.

The event loop's own server accepts until the process has no descriptor left.
"""

import asyncio
import logging
import socket
import ssl
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from kvplane.common.descriptors import Room

log = logging.getLogger(__name__)

# A connection that has been quiet for less may well have a request on its way.
_IDLE_S = 1.0
# TLS does not tell how much of a response is still unsent, so its size must.
_SLOWEST_BYTES_PER_S = 100_000
_POLL_S = 0.01
_AFTER_ERROR_S = 1.0


@dataclass(frozen=True, kw_only=True)
class Overflow:
    """What a full port does."""

    room: Room
    body: bytes  # of the 429, in JSON
    probes: Collection[str] = ()  # the paths that are served all the same

    def response(self) -> web.Response:
        headers = {"retry-after": "1"}
        return web.json_response(body=self.body, status=429, headers=headers)

    def unasked_response(self) -> bytes:
        return (
            b"HTTP/1.1 429 Too Many Requests\r\nretry-after: 1\r\nconnection: close\r\n"
            b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
        ) % (len(self.body), self.body)


class _Connection(web.RequestHandler):
    def __init__(self, client: socket.socket, server: web.Server, **options: Any) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), **options)
        self.client = client
        self.has_asked = False
        self.heard = False  # since its last response
        self.reprieved = False  # likewise
        self.lost = asyncio.Event()

    @property
    def has_input(self) -> bool:
        try:
            return self.heard or bool(self.client.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except OSError:
            return False

    def data_received(self, data: bytes) -> None:
        self.heard = self.heard or bool(data)
        super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.lost.set()

    def dismiss(self, last_words: bytes) -> None:
        if self.transport and not self.has_asked:
            self.transport.write(last_words)
        self.force_close()
        asyncio.get_running_loop().call_later(_POLL_S, self._hang_up)

    def _hang_up(self) -> None:
        """TLS would wait for the client, both to begin and to end."""
        with suppress(OSError):
            self.client.shutdown(socket.SHUT_RDWR)


class Occupancy:
    """Which of a port's connections are busy, and from when each of the others counts as idle."""

    def __init__(self, overflow: Overflow) -> None:
        self._overflow = overflow
        self._room = overflow.room
        self._open: set[_Connection] = set()
        self._idle_at: dict[_Connection, float] = {}
        self._busy = 0

    @property
    def is_full(self) -> bool:
        return len(self._open) >= self._room.connections

    def add(self, connection: _Connection) -> None:
        self._open.add(connection)
        self._rest(connection, unread_bytes=0)

    def remove(self, connection: _Connection) -> None:
        self._open.remove(connection)
        self._idle_at.pop(connection, None)

    def dismiss_idle(self) -> None:
        """Those that came to rest first, and no more than the room keeps spare."""
        if not self.is_full:
            return
        now_s = time.monotonic()
        idle = (connection for connection, at_s in self._idle_at.items() if at_s <= now_s)
        for connection in list(islice(idle, self._room.connections - self._room.busiest)):
            del self._idle_at[connection]
            # Its request is about to be handled. Only once, or a byte a second would hold a place.
            if connection.has_input and not connection.reprieved:
                connection.reprieved = True
                self._rest(connection, unread_bytes=0)
            else:
                connection.dismiss(self._overflow.unasked_response())

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        connection = request.protocol
        assert isinstance(connection, _Connection)
        connection.has_asked = True
        self._idle_at.pop(connection, None)
        self._busy += 1
        unread_bytes = 0
        try:
            response = await self._answer(request, handler)
            unread_bytes = response.content_length or 0
            return response
        finally:
            self._busy -= 1
            connection.heard = connection.reprieved = False
            if connection in self._open:
                self._rest(connection, unread_bytes)

    async def _answer(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        response: web.StreamResponse
        if self._busy > self._room.busiest and request.path not in self._overflow.probes:
            self._room.note_refusal()
            response = self._overflow.response()
        else:
            response = await handler(request)
        # A stream has promised already to keep its connection.
        if len(self._open) > self._room.busiest and not response.prepared:
            response.force_close()
        return response

    def _rest(self, connection: _Connection, unread_bytes: int) -> None:
        reading_s = unread_bytes / _SLOWEST_BYTES_PER_S
        self._idle_at[connection] = time.monotonic() + reading_s + _IDLE_S


class Site(web.BaseSite):
    def __init__(
        self,
        runner: web.AppRunner,
        listener: socket.socket,
        https: ssl.SSLContext | None,
        occupancy: Occupancy,
        **options: Any,
    ) -> None:
        """`options` are for each connection's `web.RequestHandler`."""
        super().__init__(runner, ssl_context=https)
        self._listener = listener
        self._occupancy = occupancy
        self._options = options
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def name(self) -> str:
        return str(self._listener.getsockname())

    async def start(self) -> None:
        await super().start()
        self._listener.setblocking(False)
        self._accepting = asyncio.create_task(self._keep_accepting())

    async def stop(self) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._listener.close()
        await super().stop()

    async def _keep_accepting(self) -> None:
        while True:
            if self._occupancy.is_full:
                await asyncio.sleep(_POLL_S)
                self._occupancy.dismiss_idle()
                continue
            try:
                self._take(self._listener.accept()[0])
                await asyncio.sleep(0)  # or a burst of clients would pause the running streams
            except BlockingIOError:
                await self._arrival()
            except ConnectionError:
                continue  # the client has left already
            except OSError as error:
                log.warning("Cannot accept a connection: %s", error)
                await asyncio.sleep(_AFTER_ERROR_S)

    async def _arrival(self) -> None:
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        loop.add_reader(self._listener, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self._listener)

    def _take(self, client: socket.socket) -> None:
        assert self._runner.server is not None
        connection = _Connection(client, self._runner.server, **self._options)
        self._occupancy.add(connection)
        task = asyncio.create_task(self._serve(connection))
        self._tasks.add(task)  # the loop's own reference is weak
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, connection: _Connection) -> None:
        loop = asyncio.get_running_loop()
        try:
            with suppress(OSError):  # a failed handshake
                await loop.connect_accepted_socket(
                    lambda: connection, connection.client, ssl=self._ssl_context
                )
                await connection.lost.wait()
        finally:
            self._occupancy.remove(connection)
